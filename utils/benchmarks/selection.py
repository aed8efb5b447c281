"""What it costs to capture two heads of one layer over a long prompt, beside no capture and beside stock.

Each contender has a process of its own, so that its peak memory is its own. They take turns, one call at a time.
"""

import argparse
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache
from importlib.metadata import version
from typing import Any

from utils.benchmarks.generating import hardware, positive
from utils.benchmarks.worker import MIB, peak_resident_mib
from utils.benchmarks.workloads import CHECKPOINT, TEXT

NOTHING, HEADS, LAST, REDUCED = "no capture", "two heads", "two heads, last token", "two heads, reduced"
STOCK = "stock, eager attention"
LAYER, CHOSEN_HEADS = 12, [0, 5]
# Stock keeps every head of every layer, which at ten times this length would be 420 GiB.
LONGEST_FOR_STOCK = 2048


@cache
def loaded(attention: str) -> tuple[Any, list[int]]:
    import torch
    import transformers

    from hf_capture import CaptureModel

    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(
        CHECKPOINT, dtype=torch.float32, attn_implementation=attention
    )
    ids = transformers.AutoTokenizer.from_pretrained(CHECKPOINT).encode(TEXT)
    return model if attention == "eager" else CaptureModel.wrap(model), ids


def timed_call(contender: str, length: int) -> tuple[float, float, float, list[float]]:
    """Runs in the contender's process. Gives seconds, peak MiB, kept MiB, and the last query's largest weights."""
    import torch

    from hf_capture import Select

    model, text = loaded("eager" if contender == STOCK else "sdpa")
    ids = torch.tensor([(text * length)[:length]])
    narrower: dict[str, Any] = {LAST: {"tokens": "last"}, REDUCED: {"reduce": lambda x: x.amax(-1, keepdim=True)}}
    select = Select(layers=LAYER, heads=CHOSEN_HEADS, **narrower.get(contender, {}))
    asked = {NOTHING: False, STOCK: True}.get(contender, select)
    start = time.perf_counter()
    with torch.no_grad():
        out = model(ids, output_attentions=asked, logits_to_keep=1)
    if contender == NOTHING:
        return time.perf_counter() - start, peak_resident_mib(), 0, []
    weights = out.attentions[LAYER][:, CHOSEN_HEADS] if contender == STOCK else out.trace.attentions[LAYER]
    return time.perf_counter() - start, peak_resident_mib(), weights.nbytes / MIB, weights[0, :, -1].amax(-1).tolist()


def compare(length: int, rounds: int) -> None:
    names = [NOTHING, HEADS, LAST, REDUCED] + [STOCK] * (length <= LONGEST_FOR_STOCK)
    calls: dict[str, list[Any]] = {name: [] for name in names}
    with ExitStack() as stack:
        workers = {
            name: stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))) for name in names
        }
        for name, worker in workers.items():
            worker.submit(timed_call, name, 64).result()
        for _ in range(rounds):
            for name, worker in workers.items():
                calls[name].append(worker.submit(timed_call, name, length).result())
    for name in names[2:]:
        if any(abs(one - other) > 1e-4 for one, other in zip(calls[name][0][3], calls[HEADS][0][3], strict=True)):
            raise SystemExit(f"The weights of {name!r} differ from those of {HEADS!r}, so the costs do not compare.")

    seconds = {name: statistics.median(call[0] for call in made) for name, made in calls.items()}
    print(f"\n| {length:,} tokens, median of {rounds} | seconds | times no capture | added peak, MiB | result, MiB |")
    print("| --- " * 5 + "|")
    for name, made in calls.items():
        more = made[-1][1] - calls[NOTHING][-1][1]
        times = f"{seconds[name]:.1f} | {seconds[name] / seconds[NOTHING]:.2f}"
        print(f"| {name} | {times} | {more:,.0f} | {made[-1][2]:,.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=positive, default=2048)
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--no-long", action="store_true", help="leave out the one round at ten times the length")
    args = parser.parse_args()
    print(f"{CHECKPOINT}, float32; {hardware('cpu')}; torch {version('torch')}, Transformers {version('transformers')}")
    compare(args.tokens, args.rounds)
    if not args.no_long:
        compare(10 * args.tokens, 1)


if __name__ == "__main__":
    main()
