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
SIGN = "broken on purpose"
# The first failure ends a run, so quick tests go first.
SLOW = ("tests/integration/", "tests/models/", "tests/utils/")


def broken(source: str) -> str:
    tree, failure = ast.parse(source), ast.parse(f"raise SystemError({SIGN!r})").body[0]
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


def is_noticed(path: str) -> bool:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        scratch_copy(folder)
        (folder / path).write_text(broken((folder / path).read_text(encoding="utf-8")), encoding="utf-8")
        selection = select(folder, "HEAD")
        words = Path(path).stem.strip("_")[:5]
        tests = sorted(selection.chains, key=lambda test: (words not in test, test.startswith(SLOW), test))
        output = ""
        if tests and selection.everything_because is None:
            command = [sys.executable, "-m", "pytest", "-x", "-q", "-m", "not gpu", *tests]
            environment = {**os.environ, "PYTHONPATH": name, "OMP_NUM_THREADS": "1"}
            done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
            # A failure for any other reason proves nothing.
            output = done.stdout + done.stderr if done.returncode and SIGN in done.stdout + done.stderr else ""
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
