"""A chat as the model's template writes it, and where each role's words are in that text."""

from collections.abc import Iterator
from typing import Any

from jinja2 import TemplateError

from .records import Chat

# Private-use characters, which no template treats specially.
_MARK = "\U000f0000\U000f0001"
_OURS = ("tokenize", "return_tensors", "return_dict", "padding", "truncation", "max_length")


class Template:
    def __init__(self, tokenizer: Any, options: dict[str, Any] | None, *, generating: bool) -> None:
        given = dict(options or {})
        if taken := [name for name in _OURS if name in given]:
            raise ValueError(f"harvest tokenizes the chats itself. Drop {taken[0]} from chat_template_kwargs.")
        self._is_told = bool(given.get("continue_final_message")) or "add_generation_prompt" in given
        self._tokenizer, self._generating = tokenizer, generating
        self._options = given if self._is_told else given | {"add_generation_prompt": generating}

    def answers_an_answer(self, chat: Chat) -> bool:
        """A dataset's chats often end with a reference answer, which the model would then see."""
        return self._generating and not self._is_told and chat[-1]["role"] == "assistant"

    def text_of(self, chat: Chat) -> str:
        if not (self._tokenizer.chat_template or self._options.get("chat_template")):
            raise ValueError("this is a chat, and the tokenizer has no chat template. Use a chat model, or give texts.")
        try:
            return self._tokenizer.apply_chat_template(chat, tokenize=False, **self._options)
        except (TemplateError, TypeError) as error:
            raise ValueError(f"the model's template refuses this chat ({error}). Change its messages.") from error

    def spans_of(self, chat: Chat, text: str, role: str) -> Iterator[tuple[int, int]]:
        """Few templates say where a message is, but writing it again with a mark in its place shows that."""
        for index, message in enumerate(chat):
            if message["role"] != role or not message.get("content"):
                continue
            content = _MARK if isinstance(message["content"], str) else [{"type": "text", "text": _MARK}]
            marked = self.text_of([*chat[:index], {**message, "content": content}, *chat[index + 1 :]])
            before, found, after = marked.partition(_MARK)
            if not found and marked == text:
                # The template leaves this message out.
                continue
            if not found or not text.startswith(before) or not text.endswith(after):
                raise ValueError(
                    f"the template rewrites message {index}, so its tokens cannot be told from the others. "
                    "Drop turns (--turns), or simplify that message."
                )
            yield len(before), len(text) - len(after)
