"""Turning texts, chats and ids into the tokens that the model reads, no longer than its limit."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from .chats import Template
from .records import Record, is_ids

# A tokenizer needs about 200 bytes for each character.
MOST_CHARACTERS = 2**22
_FIRST_PIECE = 2**16

# What may be worth a warning about an input.
EMPTY, TOO_LONG, TWO_BOS, ANSWERED, NO_TURN = "empty", "too long", "two BOS", "answered", "no turn"


class Tokens(NamedTuple):
    ids: list[int]
    in_turn: bytes = b""  # with `turns`: for each token, whether that role wrote it


@dataclass
class Tokenizing:
    tokenizer: Any  # none, if the input begins with token ids
    template: Template
    vocabulary: int | None
    limit: int | None
    too_long: str
    add_special_tokens: bool
    turns: str | None
    count: int = 0
    noted: defaultdict[str, list[int]] = field(default_factory=lambda: defaultdict(list))

    @cached_property
    def added(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer puts before a text, and after it."""
        if not self.add_special_tokens:
            return [], []
        bare, whole = (self._encode(["a"], add_special_tokens=adds)["input_ids"][0] for adds in (False, True))
        start = next((at for at in range(len(whole)) if whole[at : at + len(bare)] == bare), 0)
        return whole[:start], whole[start + len(bare) :]

    def __call__(self, records: list[Record]) -> Iterator[Tokens]:
        # Short texts go to the tokenizer together, which is several times as fast.
        short = [one.content for one in records if isinstance(one.content, str) and len(one.content) <= _FIRST_PIECE]
        ready = {}
        if short and self.tokenizer is not None:
            ready = dict(zip(short, self._encode(short)["input_ids"], strict=True))
        for record in records:
            try:
                tokens = self._tokens(record.content, ready)
            except ValueError as error:
                raise record.problem(str(error)) from None
            if not tokens.ids:
                self._note(EMPTY)
            elif self.limit is not None and len(tokens.ids) > self.limit:
                tokens = self._shortened(record, tokens, self.limit)
            if self.turns and tokens.ids and not any(tokens.in_turn):
                self._note(NO_TURN)
            self.count += 1
            yield tokens

    def _note(self, what: str) -> None:
        self.noted[what].append(self.count)

    def _tokens(self, content: Any, ready: dict[str, list[int]]) -> Tokens:
        if isinstance(content, str) and (not content or content.isspace()):
            return Tokens([])
        if self.turns and (isinstance(content, str) or is_ids(content)):
            raise ValueError("this is not a chat, so it has no turns. Give lists of messages, or drop turns (--turns).")
        if is_ids(content):
            if min(content) < 0 or max(content) >= (self.vocabulary or 2**31):
                wrong = min(content) if min(content) < 0 else max(content)
                raise ValueError(f"the token id {wrong} is not in the model's vocabulary. Use the model's tokenizer.")
            return Tokens(content)
        if self.tokenizer is None:
            raise ValueError("this is text, and earlier inputs are token ids. To mix them, pass tokenizer=.")
        if not isinstance(content, str):
            return self._chat(content)
        ids = ready[content] if content in ready else self._encode([self._piece(content)])["input_ids"][0]
        if (before := self.added[0]) and ids[len(before) : len(before) + 1] == before[:1]:
            self._note(TWO_BOS)
        return Tokens(ids)

    def _chat(self, chat: Any) -> Tokens:
        if self.template.answers_an_answer(chat):
            self._note(ANSWERED)
        text = self.template.text_of(chat)
        piece = self._piece(text)
        encoded = self._encode([piece], add_special_tokens=False, return_offsets_mapping=bool(self.turns))
        ids, in_turn = encoded["input_ids"][0], b""
        if self.turns:
            if "offset_mapping" not in encoded:
                raise ValueError("this tokenizer does not say where its tokens are in a text. Drop turns (--turns).")
            shift = len(text) - len(piece) if self._cuts_left else 0
            spans = [(start - shift, stop - shift) for start, stop in self.template.spans_of(chat, text, self.turns)]
            places = encoded["offset_mapping"][0]
            in_turn = bytes(any(left < stop and right > start for start, stop in spans) for left, right in places)
        # Most templates write the BOS themselves.
        bos = [one for one in self.added[0][:1] if one == self.tokenizer.bos_token_id and ids[:1] != [one]]
        return Tokens(bos + ids, bytes(len(bos)) + in_turn if self.turns else b"")

    def _piece(self, text: str) -> str:
        """Enough of a long text to go well past the limit, so that the cut changes none of the tokens that stay."""
        size = _FIRST_PIECE
        while self.limit is not None and size < len(text) and size <= MOST_CHARACTERS:
            piece = text[-size:] if self._cuts_left else text[:size]
            if len(self._encode([piece])["input_ids"][0]) > self.limit + min(self.limit, 4096) + 64:
                return piece
            size *= 2
        if len(text) > MOST_CHARACTERS:
            raise ValueError(
                f"this has {len(text):,} characters, and at most {MOST_CHARACTERS:,} can be tokenized at once. "
                "Split it into several texts."
            )
        return text

    def _shortened(self, record: Record, tokens: Tokens, limit: int) -> Tokens:
        if self.too_long == "error":
            is_cut = isinstance(record.content, str) and len(record.content) > _FIRST_PIECE
            raise ValueError(
                f"{record.place} has {'at least ' * is_cut}{len(tokens.ids)} tokens, and the most is {limit}. "
                "Split it, or set too_long (--too-long) to truncate or skip."
            )
        self._note(TOO_LONG)
        if self.too_long == "skip":
            return Tokens([])
        if isinstance(record.content, str):
            # The tokenizer cuts, because it keeps a closing special token.
            cut = self._encode([self._piece(record.content)], truncation=True, max_length=limit)
            return Tokens(cut["input_ids"][0][:limit])
        if is_ids(record.content) or not self._cuts_left:
            return Tokens(tokens.ids[:limit], tokens.in_turn[:limit])
        head = int(tokens.ids[0] == self.tokenizer.bos_token_id)
        tail = len(tokens.ids) - limit + head
        return Tokens(tokens.ids[:head] + tokens.ids[tail:], tokens.in_turn[:head] + tokens.in_turn[tail:])

    @property
    def _cuts_left(self) -> bool:
        return getattr(self.tokenizer, "truncation_side", None) == "left"

    def _encode(self, texts: list[str], **options: Any) -> Any:
        options = {"add_special_tokens": self.add_special_tokens} | options
        return self.tokenizer(texts, return_attention_mask=False, verbose=False, **options)
