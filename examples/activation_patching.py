"""The indirect-object task on GPT-2: activation patching, and each head's direct effect on the answer.

Wang et al. (2022), "Interpretability in the Wild", name 9.9, 9.6 and 10.0 as the name-mover heads.
"""

import argparse
from typing import Any

import torch
from transformers import AutoTokenizer

from hf_capture import CaptureModel, Patch, Select

TEXT = "When {} and {} went to the store, {} gave a drink to"
NAMES = [("Mary", "John"), ("John", "Mary"), ("Tom", "James"), ("James", "Tom"), ("Amy", "Martin"), ("Martin", "Amy")]


def direct_effects(model: Any, tokenizer: Any) -> torch.Tensor:
    """What each head adds to the logit of the right name over the wrong one, as `[layers, heads]`."""
    # Each pair in both orders, so that position alone cannot give the answer.
    cases = [(order, (right, wrong)) for right, wrong in NAMES for order in ((right, wrong), (wrong, right))]
    texts = [tokenizer.eos_token + TEXT.format(*order, wrong) for order, (_, wrong) in cases]
    answers = torch.tensor([[tokenizer.encode(f" {name}")[0] for name in names] for _, names in cases])
    last, blocks, norm = Select(tokens="last"), model.transformer.h, model.transformer.ln_f
    path = f"transformer.h.{len(blocks) - 1}"
    captured = model(**tokenizer(texts, return_tensors="pt"), capture={"head_outputs": last, path: last}).trace.captured

    # With its scale held fixed, the final norm is linear, and folds into the direction.
    direction = (model.lm_head.weight[answers[:, 0]] - model.lm_head.weight[answers[:, 1]]) * norm.weight
    direction = (direction - direction.mean(-1, keepdim=True)) / captured[path][:, 0].std(-1, keepdim=True)
    effects = []
    for layer, outputs in captured["head_outputs"].items():
        projection = blocks[layer].attn.c_proj.weight.view(*outputs.shape[2:], -1)
        effects.append(torch.einsum("bhd,hdw,bw->h", outputs[:, 0], projection, direction) / len(cases))
    return torch.stack(effects)


def recovered(model: Any, tokenizer: Any) -> tuple[torch.Tensor, list[str]]:
    """How much of the right answer returns when one clean state goes into the corrupted run, as `[layers, tokens]`."""
    clean, corrupted = (
        tokenizer(TEXT.format("Mary", "John", name), return_tensors="pt")["input_ids"] for name in ("John", "Mary")
    )
    mary, john = (tokenizer.encode(name)[0] for name in (" Mary", " John"))

    def preference(out: Any) -> torch.Tensor:
        return out.logits[:, -1, mary] - out.logits[:, -1, john]

    asking = {"capture": {"transformer.h.*": True}, "logits_to_keep": 1}
    good, bad = model(clean, **asking), model(corrupted, **asking)
    # Row t has the clean state at position t alone, so one batch covers a layer.
    length = clean.shape[1]
    is_clean = torch.eye(length, dtype=torch.bool)[..., None]
    rows = []
    for path, states in good.trace.captured.items():
        patch = Patch(path, torch.where(is_clean, states, bad.trace.captured[path]))
        rows.append(preference(model(corrupted.expand(length, -1), edits=[patch], logits_to_keep=1)))
    shares = (torch.stack(rows) - preference(bad)) / (preference(good) - preference(bad))
    return shares, good.trace.row(0).tokens(tokenizer)


def draw(shares: torch.Tensor, tokens: list[str], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.5), layout="constrained")
    ax = figure.subplots()
    figure.colorbar(
        ax.imshow(shares, cmap="RdBu", vmin=-1, vmax=1, aspect="auto"), label="share of the answer recovered"
    )
    ax.set_xticks(range(len(tokens)), tokens, rotation=90)
    ax.set(ylabel="block whose output is patched", title="Where GPT-2 holds the indirect object")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", metavar="FILE", default="patching.png", help="the heat map; needs matplotlib")
    args = parser.parse_args()
    tokenizer: Any = AutoTokenizer.from_pretrained("openai-community/gpt2")
    model = CaptureModel.from_pretrained("openai-community/gpt2")
    with torch.no_grad():
        effects, (shares, tokens) = direct_effects(model, tokenizer), recovered(model, tokenizer)

    print("head   direct effect on the logit difference")
    for index in effects.flatten().topk(5).indices.tolist():
        layer, head = divmod(index, effects.shape[1])
        print(f"{f'{layer}.{head}':<6} {effects[layer, head]:+.2f}")
    print("block  the position that recovers most")
    for block, row in enumerate(shares):
        print(f"{block:<6} {tokens[int(row.argmax())]!r}@{int(row.argmax())} {row.max():.0%}")
    draw(shares, tokens, args.plot)
    print(f"Wrote {args.plot}")


if __name__ == "__main__":
    main()
