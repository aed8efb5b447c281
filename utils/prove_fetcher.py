"""Break each source file in turn in a scratch copy, and confirm that the fetcher selects a test which notices.

A file is broken by making all its functions raise, since an error on import would be noticed too easily.
"""

import argparse
import ast
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from utils.fetching.changes import docstring_of, present_files
from utils.tests_fetcher import PACKAGE, select

ROOT = Path(__file__).parents[1]
# Broken code leaves this file behind, since the command, for one, does not show the errors that it catches.
SIGN = "broken-code-ran"
# The first failure ends a run, so these broad and quick tests go before the rest of a selection.
FIRST = ("core/test_generate.py", "core/test_stream.py", "tests/test_cli.py", "test_report.py", "test_modes.py")
NAMESAKES = {"assembling": "trace", "entry": "trace", "joining": "trace", "source": "trace", "maps": "plot"}
NAMESAKES |= {"assertions": "report", "findings": "report", "own_cache_steps": "modes"}


def broken(source: str, sign: Path) -> str:
    tree = ast.parse(source)
    failure = ast.parse(f"raise SystemError(open({str(sign)!r}, 'w').close() or 'broken on purpose')").body[0]
    functions: list[ast.FunctionDef | ast.Module] = [
        node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)
    ]
    for node in functions or [tree]:
        node.body.insert(int(docstring_of(node) is not None), failure)
    return ast.unparse(tree)


def scratch_copy(folder: Path) -> None:
    for name in present_files(ROOT):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    identity = ["-c", "user.name=proof", "-c", "user.email=proof@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Unbroken"]):
        subprocess.run(["git", *command], cwd=folder, check=True, capture_output=True)


def likeliest_first(path: str, tests: list[str]) -> list[str]:
    stem = Path(path).stem.strip("_")[:4]
    stem = "cli" if "/commands/" in path else NAMESAKES.get(Path(path).stem, stem)

    def rank(test: str) -> tuple[bool, int, str]:
        is_namesake = f"test_{stem}" in test and "/integration/" not in test
        return not is_namesake, next((index for index, end in enumerate(FIRST) if test.endswith(end)), len(FIRST)), test

    return sorted(tests, key=rank)


def failure_in(folder: Path, tests: list[str]) -> str:
    """pytest's output if a test met the broken code. A failure for any other reason proves nothing."""
    command = [sys.executable, "-m", "pytest", "-x", "-q", "-m", "not gpu", *tests]
    environment = {**os.environ, "PYTHONPATH": str(folder), "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    return done.stdout + done.stderr if done.returncode and (folder / SIGN).exists() else ""


def is_noticed(path: str) -> bool:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        scratch_copy(folder)
        (folder / path).write_text(broken((folder / path).read_text(encoding="utf-8"), folder / SIGN), encoding="utf-8")
        selection = select(folder, "HEAD")
        tests = [] if selection.everything_because else likeliest_first(path, list(selection.chains))
        outputs = (failure_in(folder, part) for part in (tests[:1], tests[1:6], tests[6:]) if part)
        output = next(filter(None, outputs), "")
    failed = [line.split()[1] for line in output.splitlines() if line.startswith(("FAILED ", "ERROR "))]
    verdict = f"noticed by {failed[0] if failed else 'loading the tests'}" if output else "NOT NOTICED"
    print(f"{path}: {len(tests)} selected, {verdict}", flush=True)
    return bool(output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", help="by default, every source file")
    parser.add_argument("--jobs", type=int, default=min(4, os.cpu_count() or 1))
    args = parser.parse_args()
    paths = args.paths or sorted(
        path for path in present_files(ROOT) if path.startswith(PACKAGE) and path.endswith(".py")
    )
    with ThreadPoolExecutor(args.jobs) as threads:
        noticed = sum(threads.map(is_noticed, paths))
    print(f"{noticed} of {len(paths)} broken files were noticed.")
    sys.exit(noticed < len(paths))


if __name__ == "__main__":
    main()
