"""Time `generate` with capture, beside stock Transformers, nnsight, TransformerLens, llama.cpp and the limit.

Each contender has a process and an empty compile cache of its own, so that its first call and its peak memory are
its own. They take turns, one call at a time, so that a change in the machine's load reaches all of them.
"""

import argparse
import json
import multiprocessing
import platform
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from utils.benchmarks import report
from utils.benchmarks.report import COMPILED, LENS, LIMIT, LLAMA_CPP, NNSIGHT, OURS, UNCOMPILED
from utils.benchmarks.worker import THEN_FORWARD, Call, disagreement, load, timed_call
from utils.benchmarks.workloads import (
    EVERYTHING,
    HEADLINE,
    NOTHING,
    ONE_LAYER,
    REQUESTS,
    WORKLOADS,
    Workload,
)

# Each contender's class, and its calls. Stock cannot select a layer's weights, so "everything" is its way to one.
CONTENDERS = {
    OURS: ("Ours", REQUESTS),
    UNCOMPILED: ("Uncompiled", (EVERYTHING, NOTHING, THEN_FORWARD)),
    COMPILED: ("Compiled", (EVERYTHING, NOTHING)),
    NNSIGHT: ("Nnsight", (EVERYTHING, ONE_LAYER)),
    LENS: ("Lens", (EVERYTHING, ONE_LAYER)),
    LLAMA_CPP: ("LlamaCpp", (NOTHING,)),
    LIMIT: ("Limit", (NOTHING,)),
}
# Calls that are nearly all steps, for the costs of a step.
SHORT_CALL = {"prompt_tokens": 2, "max_new_tokens": 24}
LARGE_CACHE = {"cache_implementation": "static", "max_cache_len": 8192}


def hardware(device: str) -> str:
    """Runs in a contender's process."""
    import torch

    if device != "cpu":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    names = (
        [line.partition(": ")[2] for line in info.read_text().splitlines() if "model name" in line]
        if info.exists()
        else []
    )
    return f"{names[0] if names else platform.processor()}, {torch.get_num_threads()} threads"


def start(stack: ExitStack, name: str, workload: Workload, cache_folder: str) -> ProcessPoolExecutor:
    worker = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
    worker.submit(load, CONTENDERS[name][0], workload, cache_folder).result()
    return worker


def measure(workload: Workload, *, with_peers: bool, short_calls: int) -> dict[str, Any]:
    # TransformerLens has no beam search of its own.
    absent = {LENS, NNSIGHT} if not with_peers else {LENS} if workload.beams > 1 else set()
    absent |= set() if workload.suits_llama_cpp() else {LLAMA_CPP}
    names = [name for name in CONTENDERS if name not in absent]
    calls: dict[str, dict[str, list[Call]]] = {name: {one: [] for one in CONTENDERS[name][1]} for name in names}
    with ExitStack() as stack:
        folders = {name: stack.enter_context(tempfile.TemporaryDirectory()) for name in names}
        workers = {name: start(stack, name, workload, folders[name]) for name in names}
        for number in range(workload.rounds + 1):
            print(f"{workload.title}: {f'round {number}' if number else 'first calls'}", file=sys.stderr)
            for name in names:
                for request, made in calls[name].items():
                    made.append(workers[name].submit(timed_call, request).result())
        for name in set(names) - {LIMIT, LLAMA_CPP}:
            for call in (call for made in calls[name].values() for call in made):
                if (
                    why := workers[UNCOMPILED]
                    .submit(disagreement, call, calls[UNCOMPILED][EVERYTHING][0].tokens)
                    .result()
                ):
                    sys.exit(f"{workload.title}, {name}: {why}, so the times do not compare.")
        tokens = workload.batch * workload.new_tokens
        result = {
            "hardware": workers[LIMIT].submit(hardware, workload.device).result(),
            "speeds": {
                name: {request: [tokens / call.seconds for call in made[1:]] for request, made in calls[name].items()}
                for name in names
            },
            "cold": {name: _first_call(calls[name][EVERYTHING][0]) for name in (OURS, COMPILED, UNCOMPILED)},
        }
        if short_calls:
            result |= _step_costs(workers[OURS], short_calls)
            for worker in workers.values():
                worker.shutdown()
            result["warm"] = {name: _warm_call(name, workload, folders[name]) for name in (OURS, COMPILED)}
    return result


def _warm_call(name: str, workload: Workload, cache_folder: str) -> tuple[float, float]:
    with ExitStack() as stack:
        return _first_call(start(stack, name, workload, cache_folder).submit(timed_call, EVERYTHING).result())


def _first_call(call: Call) -> tuple[float, float]:
    return call.seconds, call.peak_mib


def _step_costs(worker: ProcessPoolExecutor, count: int) -> dict[str, Any]:
    kinds: list[tuple[str, dict[str, Any]]] = [(NOTHING, {}), (EVERYTHING, {}), (EVERYTHING, LARGE_CACHE)]
    made: list[list[Call]] = [[] for _ in kinds]
    for number in range(-(-count // len(kinds))):
        for index in (0, 1, 2) if number % 2 else (2, 1, 0):
            made[index].append(worker.submit(timed_call, kinds[index][0], **SHORT_CALL, **kinds[index][1]).result())

    def ratio(calls: list[Call], others: list[Call]) -> float:
        return statistics.median(one.seconds / other.seconds for one, other in zip(calls, others, strict=True))

    resident = [call.resident_mib for call in made[1]]
    return {
        "capture cost": ratio(made[1], made[0]),
        "cache cost": ratio(made[2], made[1]),
        "resident": (resident[0], resident[-1], max(resident)),
    }


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    trained = [name for name, workload in WORKLOADS.items() if not workload.has_random_weights]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=trained)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--random-weights", action="store_true", help="the checkpoint's shape, with no download")
    parser.add_argument("--no-peers", action="store_true", help="leave out nnsight and TransformerLens")
    parser.add_argument("--prompt-tokens", type=positive)
    parser.add_argument("--new-tokens", type=positive)
    parser.add_argument("--rounds", type=positive, help="timed calls of each contender")
    parser.add_argument("--memory-calls", type=positive, default=200, help="short calls, for step costs and memory")
    parser.add_argument("--results", type=Path, help="a JSON file for the figures; workloads that it holds are not run")
    parser.add_argument("--chart", type=Path, help="an image file to draw the ratios in")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    results = json.loads(args.results.read_text()) if args.results and args.results.exists() else {}
    given = {name: getattr(args, name) for name in ("device", "prompt_tokens", "new_tokens", "rounds")}
    for name in args.workloads:
        workload = replace(WORKLOADS[name], **{name: value for name, value in given.items() if value})
        workload = replace(workload, has_random_weights=workload.has_random_weights or args.random_weights)
        if name in results or (workload.has_random_weights and not workload.shape):
            continue
        is_detailed = name == HEADLINE
        with_peers = not args.no_peers and not workload.has_random_weights
        results[name] = measure(workload, with_peers=with_peers, short_calls=args.memory_calls * is_detailed)
        if args.results:
            args.results.write_text(json.dumps(results))
    titled = {WORKLOADS[name].title: results[name] for name in args.workloads if name in results}
    if not titled:
        sys.exit("These workloads need their trained weights. Drop --random-weights.")
    print(
        f"{next(iter(titled.values()))['hardware']}; torch {version('torch')}, Transformers {version('transformers')}"
    )
    print(report.tables(titled))
    print("\nEvery call's tokens and sampled tensors agree with stock's.")
    if args.chart:
        report.draw(titled, args.chart)


if __name__ == "__main__":
    main()
