"""Time a sweep of steering strengths, beside our unedited decoding, stock with a hook, and nnsight.

Each contender has a process of its own, and they take turns at each strength.
"""

import argparse
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache
from importlib.metadata import version
from typing import Any

from utils.benchmarks.generating import hardware, positive
from utils.benchmarks.workloads import CHECKPOINT, TEXT

STEERED, UNEDITED, HOOKED, NNSIGHT = "hf_capture, steered", "hf_capture, unedited", "stock with a hook", "nnsight"
LAYER, PROMPT_TOKENS, NEW_TOKENS = 15, 16, 32


@cache
def generator(contender: str) -> Callable[[float], Any]:
    import torch
    import transformers

    from hf_capture import CaptureModel, Steer

    transformers.logging.disable_progress_bar()
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype=torch.float32)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(CHECKPOINT)
    ids = torch.tensor([tokenizer.encode(TEXT)[:PROMPT_TOKENS]])
    vector = torch.randn(model.config.hidden_size, generator=torch.Generator().manual_seed(0))
    options: dict[str, Any] = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "do_sample": False}

    def with_hook(strength: float) -> Any:
        with model.model.layers[LAYER].register_forward_hook(lambda module, args, output: output + strength * vector):
            return model.generate(ids, **options)

    def with_nnsight(strength: float) -> Any:
        with model.generate(ids, **options) as tracer:
            for _ in tracer.iter[:NEW_TOKENS]:
                layer = model.model.layers[LAYER]
                layer.output = layer.output + strength * vector
            sequences = tracer.result.save()
        return sequences

    def with_edits(strength: float) -> Any:
        edits = [Steer(f"model.layers.{LAYER}", vector, strength=strength)] if contender == STEERED else []
        return model.generate(ids, **options, edits=edits, compile_config=transformers.CompileConfig(fullgraph=True))

    if contender == NNSIGHT:
        import nnsight

        model = nnsight.TransformersModel(model, tokenizer=tokenizer, task="text-generation")
    elif contender != HOOKED:
        CaptureModel.wrap(model)
    return {HOOKED: with_hook, NNSIGHT: with_nnsight}.get(contender, with_edits)


def timed_call(contender: str, strength: float) -> tuple[float, list[int]]:
    generate = generator(contender)
    start = time.perf_counter()
    tokens = generate(strength)[0].tolist()
    return time.perf_counter() - start, tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--values", type=positive, default=50)
    args = parser.parse_args()
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "nnsight"))
    print(
        f"{CHECKPOINT}, float32, {args.values} strengths of {NEW_TOKENS} tokens; {hardware('cpu')}; {versions}",
        flush=True,
    )
    calls: dict[str, list[tuple[float, list[int]]]] = {name: [] for name in (NNSIGHT, HOOKED, UNEDITED, STEERED)}
    with ExitStack() as stack:
        workers = {
            name: stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))) for name in calls
        }
        for number in range(args.values + 1):
            print(f"strength {number} of {args.values}" if number else "first calls", file=sys.stderr)
            # In both orders, so that neither of ours always follows the other.
            for name in list(calls)[:: 1 if number % 2 == 0 else -1]:
                calls[name].append(workers[name].submit(timed_call, name, 10 * number / args.values - 5).result())
    tokens = {name: [call[1] for call in made] for name, made in calls.items()}
    if not tokens[STEERED] == tokens[HOOKED] == tokens[NNSIGHT] != tokens[UNEDITED]:
        sys.exit("The steered tokens differ between contenders, so the times do not compare.")

    seconds = {name: [call[0] for call in made[1:]] for name, made in calls.items()}
    print("\n| | sweep, s | times unedited | median call, s | first call, s |")
    print("| --- " * 5 + "|")
    for name in reversed(calls):
        total = f"{sum(seconds[name]):.1f} | {sum(seconds[name]) / sum(seconds[UNEDITED]):.3f}"
        print(f"| {name} | {total} | {statistics.median(seconds[name]):.2f} | {calls[name][0][0]:.1f} |")
    print("The steered tokens agree at every strength.")


if __name__ == "__main__":
    main()
