"""Time `harvest` beside the usual stock loop, and compare its peak memory at ten times the data.

Each run has a process of its own, and the two contenders take turns.
"""

import argparse
import multiprocessing
import random
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any

import psutil

from utils.benchmark import hardware, positive
from utils.benchmark_worker import MIB
from utils.benchmark_workloads import CHECKPOINT, TEXT

LAYER, STOCK_BATCH = 15, 16
OURS, STOCK, SORTED = "hf_capture", "stock, in file order", "stock, sorted by length"


def mixed_texts(count: int) -> list[str]:
    """Lengths are spread evenly from 8 to 128 words."""
    draw = random.Random(0)
    return [" ".join(draw.choices(TEXT.split(), k=draw.randint(8, 128))) for _ in range(count)]


@contextmanager
def sampling_memory() -> Iterator[list[float]]:
    """The process's own record of its peak would be that of loading the model."""
    samples: list[float] = []
    is_done = threading.Event()

    def sample() -> None:
        while not is_done.wait(0.02):
            samples.append(psutil.Process().memory_info().rss / MIB)

    threading.Thread(target=sample, daemon=True).start()
    yield samples
    is_done.set()


def timed_run(contender: str, count: int, layer: int = LAYER) -> tuple[float, float, list[list[float]]]:
    """Tokens a second, peak MiB, and the first texts' last states. Only ours pays for writing to the disk."""
    import torch
    import transformers

    from hf_capture import harvest

    transformers.logging.disable_progress_bar()
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype=torch.float32)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(CHECKPOINT, padding_side="right")
    texts, states = mixed_texts(count), {}
    with tempfile.TemporaryDirectory() as folder, torch.no_grad(), sampling_memory() as resident:
        start = time.perf_counter()
        if contender == OURS:
            rows = harvest(model, texts, folder, tokenizer=tokenizer, output_hidden_states=layer, progress=False)
        else:
            order = sorted(range(count), key=lambda index: len(texts[index]) * (contender == SORTED))
            for batch in torch.tensor(order).split(STOCK_BATCH):
                inputs = tokenizer([texts[index] for index in batch], padding=True, return_tensors="pt")
                kept = model(**inputs, output_hidden_states=True).hidden_states[layer]
                for index, row, mask in zip(batch.tolist(), kept, inputs["attention_mask"], strict=True):
                    states[index] = row[mask.bool()]
        seconds, peak = time.perf_counter() - start, max(resident)
        if contender == OURS:
            states = {index: rows[index].hidden_states[layer] for index in range(min(count, STOCK_BATCH))}
    tokens = sum(len(tokenizer.encode(text)) for text in texts)
    return tokens / seconds, peak, [states[index][-1].tolist() for index in range(min(count, STOCK_BATCH))]


def in_new_process(*args: Any) -> tuple[float, float, list[list[float]]]:
    print(*args[:2], file=sys.stderr)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        return worker.submit(timed_run, *args).result()


def main() -> None:
    import torch

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=positive, default=64)
    parser.add_argument("--rounds", type=positive, default=3)
    args = parser.parse_args()
    print(f"{CHECKPOINT}, float32, hidden state {LAYER}, {args.texts} texts; {hardware('cpu')}", flush=True)
    rounds = [{name: in_new_process(name, args.texts) for name in (OURS, STOCK, SORTED)} for _ in range(args.rounds)]
    for runs in rounds:
        for run in runs.values():
            torch.testing.assert_close(torch.tensor(run[2]), torch.tensor(runs[STOCK][2]), rtol=1e-3, atol=1e-3)
    speeds = {name: statistics.median(runs[name][0] for runs in rounds) for name in rounds[0]}
    print("\n| | tokens/s, median | times stock in file order | peak memory, MiB |\n" + "| --- " * 4 + "|")
    for name, speed in speeds.items():
        peak = statistics.median(runs[name][1] for runs in rounds)
        print(f"| {name} | {speed:,.0f} | {speed / speeds[STOCK]:.2f} | {peak:,.0f} |", flush=True)
    speed, peak, _ = in_new_process(OURS, 10 * args.texts)
    print(f"| {OURS}, ten times the texts | {speed:,.0f} | {speed / speeds[STOCK]:.2f} | {peak:,.0f} |")
    print("\nThe states agree.")


if __name__ == "__main__":
    main()
