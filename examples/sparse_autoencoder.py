"""Train a small sparse autoencoder on a harvest, splice it into GPT-2, and clamp one feature while it generates."""

import itertools
import tempfile
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer

from hf_capture import Apply, CaptureModel, Select, harvest

NAME, LAYER, WORD, PROMPT = "openai-community/gpt2", 3, " dog", "<|endoftext|>This morning I took my son to the"
STARTS = ["I saw a", "She bought the", "We talked about our", "He wanted a new", "They found my", "Look at that"]
NOUNS = "dog car house garden book piano boat horse phone cake school river".split()  # noqa: SIM905
ENDS = [" yesterday.", " and smiled.", ", which was old."]


class Autoencoder(nn.Module):
    """Each token keeps its 8 strongest features."""

    def __init__(self, width: int, features: int = 256) -> None:
        super().__init__()
        self.encoder, self.decoder = nn.Linear(width, features), nn.Linear(features, width)

    def encode(self, states: Tensor) -> Tensor:
        strengths = self.encoder(states - self.decoder.bias).relu()
        return strengths * (strengths >= strengths.topk(8).values[..., -1:])

    def forward(self, states: Tensor) -> Tensor:
        return self.decoder(self.encode(states))


def main() -> None:
    torch.manual_seed(0)
    model = CaptureModel.from_pretrained(NAME).requires_grad_(False)
    tokenizer: Any = AutoTokenizer.from_pretrained(NAME)
    texts = [f"<|endoftext|>{start} {noun}{end}" for start, noun, end in itertools.product(STARTS, NOUNS, ENDS)]
    sae = Autoencoder(model.config.hidden_size)
    optimizer = torch.optim.Adam(sae.parameters(), lr=3e-3)
    with tempfile.TemporaryDirectory() as folder:
        # The first token's state is far larger than any other's.
        rows = harvest(model, texts, folder, capture={"resid_post": Select(layers=LAYER, tokens=slice(1, None))})
        for epoch in range(40):
            for states in rows.token_batches(128, seed=epoch):
                error = (sae(states) - states).square().mean()
                optimizer.zero_grad()
                error.backward()
                optimizer.step()
        print(f"Variance explained: {1 - error / states.var(0).mean():.0%}")
        ids = torch.cat([row.sequence[1:] for row in rows])
        strengths = sae.encode(torch.cat([row.captured["resid_post"][LAYER] for row in rows])).detach()
    is_word = ids == tokenizer.encode(WORD)[0]
    feature = int((strengths[is_word].mean(0) - strengths[~is_word].mean(0)).argmax())

    def clamped(states: Tensor) -> Tensor:
        features = sae.encode(states)
        # What the autoencoder cannot explain is put back, so that the clamp is the only change.
        unexplained = states - sae.decoder(features)
        features[..., feature] = 2 * strengths[:, feature].max()
        return sae.decoder(features) + unexplained

    inputs = tokenizer(PROMPT, return_tensors="pt")
    # Only at " son".
    splice = Apply("resid_post", clamped, layers=LAYER, tokens=inputs["input_ids"].shape[1] - 3)
    for title, edits in (("As it is", []), (f"With feature {feature}, of {WORD!r}, clamped", [splice])):
        tokens = model.generate(**inputs, edits=edits, max_new_tokens=12, pad_token_id=tokenizer.eos_token_id)
        print(f"{title}: {tokenizer.decode(tokens[0], skip_special_tokens=True)!r}")


if __name__ == "__main__":
    main()
