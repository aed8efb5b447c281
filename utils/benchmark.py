"""Time `generate` with all attentions and hidden states, beside stock Transformers and the weight-read limit.

Each contender has a process and an empty compile cache of its own, so that its first call and its peak memory are
its own. They take turns, one call at a time, so that a change in the machine's load reaches all of them.
"""

import argparse
import multiprocessing
import os
import platform
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHECKPOINT_SHAPE: dict[str, Any] = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
TEXT = "The lighthouse keeper climbed the stairs each evening, lit the lamp and wrote the weather in her book. "
OURS, UNCOMPILED, COMPILED, LIMIT = "hf_capture", "stock, uncompiled", "stock, compiled", "weight-read limit"
MIB = 2**20


@dataclass
class Call:
    seconds: float
    tokens: list[int] | None
    resident_mib: float
    peak_mib: float


_generate: Callable[[], list[int] | None]


def load(contender: str, args: argparse.Namespace, cache_folder: str) -> None:
    """Runs in the contender's process."""
    global _generate
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache_folder
    import torch
    import transformers

    from hf_capture import CaptureModel

    transformers.logging.disable_progress_bar()
    loading: dict[str, Any] = {"dtype": torch.float32, "attn_implementation": "sdpa" if contender == OURS else "eager"}
    model: Any
    if args.random_weights:
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**CHECKPOINT_SHAPE), **loading)
        ids = torch.randint(3, model.config.vocab_size, (1, args.prompt_tokens))
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(CHECKPOINT, **loading)
        tokenizer = transformers.AutoTokenizer.from_pretrained(CHECKPOINT)
        ids = torch.tensor([(tokenizer.encode(TEXT) * args.prompt_tokens)[: args.prompt_tokens]])
    model, ids = model.to(args.device).eval(), ids.to(args.device)

    if contender == LIMIT:
        floats = torch.ones(model.num_parameters(), device=args.device)

        def read_weights() -> None:
            torch.stack([floats.sum() for _ in range(args.new_tokens)]).tolist()

        _generate = read_weights
        return

    options: dict[str, Any] = {
        "attention_mask": torch.ones_like(ids),
        "max_new_tokens": args.new_tokens,
        "eos_token_id": None,
        "do_sample": False,
        "output_attentions": True,
        "output_hidden_states": True,
        "return_dict_in_generate": True,
    }
    if contender == OURS:
        CaptureModel.wrap(model)
        options["compile_config"] = transformers.CompileConfig(fullgraph=True)
    elif contender == COMPILED:
        # Stock does not copy its outputs, so under its CUDA graphs each step would overwrite the last one's.
        compile_config: Any = transformers.CompileConfig(mode="default")
        compile_config._compile_all_devices = True
        options |= {"compile_config": compile_config, "cache_implementation": "static"}
    _generate = lambda: model.generate(ids, **options).sequences[0].tolist()  # noqa: E731


def timed_call(device: str) -> Call:
    """Runs in the contender's process. Reading the tokens waits for the device."""
    import torch

    start = time.perf_counter()
    tokens = _generate()
    seconds = time.perf_counter() - start
    if device == "cpu":
        return Call(seconds, tokens, psutil.Process().memory_info().rss / MIB, peak_resident_mib())
    return Call(seconds, tokens, torch.cuda.memory_reserved() / MIB, torch.cuda.max_memory_allocated() / MIB)


def peak_resident_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / MIB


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


def print_table(calls: dict[str, list[Call]], new_tokens: int) -> None:
    speeds = {name: [new_tokens / call.seconds for call in made[1:]] for name, made in calls.items()}
    medians = {name: statistics.median(values) for name, values in speeds.items()}
    print("\n| | tokens/s, median | slowest to fastest | first call, s | peak memory, MiB |")
    print("| --- " * 5 + "|")
    for name, made in calls.items():
        costs = "| |" if name == LIMIT else f"{made[0].seconds:.1f} | {made[-1].peak_mib:,.0f} |"
        print(f"| {name} | {medians[name]:.1f} | {min(speeds[name]):.1f} to {max(speeds[name]):.1f} | {costs}")
    ratio = medians[OURS] / max(medians[UNCOMPILED], medians[COMPILED])
    print(
        f"\nhf_capture: {ratio:.2f} times the fastest stock capture, {medians[OURS] / medians[LIMIT]:.0%} of the limit."
    )


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--random-weights", action="store_true", help="the checkpoint's shape, with no download")
    parser.add_argument("--prompt-tokens", type=positive, default=64)
    parser.add_argument("--new-tokens", type=positive, default=64)
    parser.add_argument("--rounds", type=positive, default=9, help="timed calls of each contender")
    parser.add_argument("--memory-calls", type=positive, default=200, help="further calls that watch our memory")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    calls: dict[str, list[Call]] = {name: [] for name in (OURS, UNCOMPILED, COMPILED, LIMIT)}
    with ExitStack() as stack:
        workers = {}
        for name in calls:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            workers[name] = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            workers[name].submit(load, name, args, folder).result()
        machine = workers[LIMIT].submit(hardware, args.device).result()
        weights = "random weights" if args.random_weights else "trained weights"
        print(f"{CHECKPOINT}, {weights}, float32, batch 1, {args.prompt_tokens} + {args.new_tokens} tokens")
        print(f"{machine}; torch {version('torch')}, Transformers {version('transformers')}", flush=True)

        for number in range(args.rounds + 1):
            print(f"round {number} of {args.rounds}" if number else "first calls", file=sys.stderr)
            for name, worker in workers.items():
                calls[name].append(worker.submit(timed_call, args.device).result())
        for name in (OURS, COMPILED):
            if any(call.tokens != calls[UNCOMPILED][0].tokens for call in calls[name]):
                sys.exit(f"The tokens of {name} differ from those of {UNCOMPILED}, so the times do not compare.")
        print_table(calls, args.new_tokens)
        print("The tokens agree in every call.", flush=True)

        resident = [
            workers[OURS].submit(timed_call, args.device).result().resident_mib for _ in range(args.memory_calls)
        ]
        print(
            f"Our resident memory over {args.memory_calls} more calls: {resident[0]:,.0f} MiB after the first, "
            f"{resident[-1]:,.0f} after the last, {max(resident):,.0f} at most."
        )


if __name__ == "__main__":
    main()
