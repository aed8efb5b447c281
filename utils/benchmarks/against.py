"""Time a repeated request that captures everything, beside another commit of hf_capture. They take turns."""

import argparse
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from utils.benchmarks.worker import load, timed_call
from utils.benchmarks.workloads import EVERYTHING, HEADLINE, WORKLOADS

ROOT = Path(__file__).parents[2]


def import_from(folder: str) -> None:
    sys.path.insert(0, folder)
    import hf_capture

    assert Path(hf_capture.__file__).is_relative_to(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=[HEADLINE])
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    print(f"| | tokens/s | at {args.commit} | times as fast | peak MiB | at {args.commit} |\n{'| --- ' * 6}|")
    with tempfile.TemporaryDirectory() as other, tempfile.TemporaryDirectory() as cache:
        archive = subprocess.run(
            ["git", "archive", args.commit, "hf_capture"], cwd=ROOT, check=True, capture_output=True
        )
        subprocess.run(["tar", "-x", "-C", other], input=archive.stdout, check=True)
        for workload in map(WORKLOADS.__getitem__, args.workloads):
            with ExitStack() as stack:
                workers = [
                    stack.enter_context(
                        ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), import_from, (one,))
                    )
                    for one in (str(ROOT), other)
                ]
                for worker in workers:
                    worker.submit(load, "Ours", workload, cache).result()
                _, *pairs = [
                    [one.submit(timed_call, EVERYTHING).result() for one in workers] for _ in range(args.rounds + 1)
                ]
            if workload.dtype == "float32" and any(ours.tokens != theirs.tokens for ours, theirs in pairs):
                sys.exit(f"{workload.title}: the tokens differ, so the times do not compare.")
            tokens = workload.batch * workload.new_tokens
            speeds = [tokens / statistics.median(call.seconds for call in calls) for calls in zip(*pairs, strict=True)]
            ratio = statistics.median(theirs.seconds / ours.seconds for ours, theirs in pairs)
            peaks = " | ".join(f"{call.peak_mib:,.0f}" for call in pairs[-1])
            print(f"| {workload.title} | {speeds[0]:.1f} | {speeds[1]:.1f} | **{ratio:.2f}** | {peaks} |", flush=True)


if __name__ == "__main__":
    main()
