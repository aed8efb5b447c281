"""What differs between the working tree and a base, according to git."""

import ast
import os
import subprocess
import warnings
from pathlib import Path
from typing import Literal

Kind = Literal["code", "docstrings", "layout"]


class FetcherError(Exception):
    """The question cannot be answered."""


class SelectEverything(Exception):
    """The effect of the change is unknown. The message says why."""


def git(root: Path, *arguments: str) -> bytes | None:
    """The command's output, or `None` if it failed."""
    done = subprocess.run(["git", "-C", root, *arguments], capture_output=True)
    return None if done.returncode else done.stdout


def repository_at(*folders: Path) -> Path:
    for folder in folders:
        if (top := git(folder, "rev-parse", "--show-toplevel")) is not None:
            return Path(os.fsdecode(top.removesuffix(b"\n")))
    raise FetcherError(f"{folders[0]} is not in a git repository.")


def merge_base(root: Path, ref: str) -> str:
    commit = git(root, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}")
    base = None if commit is None else git(root, "merge-base", commit.decode().strip(), "HEAD")
    if base is not None:
        return base.decode().strip()
    if git(root, "rev-parse", "--is-shallow-repository") == b"true\n":
        raise SelectEverything(f"the base {ref!r} cannot be found in this shallow clone (try git fetch --unshallow)")
    if commit is None:
        raise FetcherError(
            f"{ref!r} is not a branch, tag or commit of this repository. `git branch -a` lists branches."
        )
    raise SelectEverything(f"{ref!r} and HEAD have no commit in common")


def present_files(root: Path) -> set[str]:
    listed = _paths(root, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    return {path for path in listed if (root / path).is_file()}


def changed_files(root: Path, base: str) -> list[str]:
    """A renamed file counts under both names."""
    tracked = _paths(root, "diff", "--name-only", "-z", "--no-renames", base, "--")
    return sorted({*tracked, *_paths(root, "ls-files", "-z", "--others", "--exclude-standard")})


def parse(source: bytes, path: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source, path)
    except (SyntaxError, ValueError) as error:
        raise SelectEverything(f"{path} does not parse ({error})") from None


def kind_of_change(root: Path, base: str, path: str) -> Kind:
    before = git(root, "cat-file", "blob", f"{base}:{path}")
    if before is None or not (root / path).is_file() or not path.endswith(".py"):
        return "code"
    trees = [parse(source, path) for source in (before, (root / path).read_bytes())]
    if ast.dump(trees[0]) == ast.dump(trees[1]):
        return "layout"
    for node in (node for tree in trees for node in list(ast.walk(tree))):
        if docstring_of(node) is not None:
            del node.body[0]  # type: ignore[attr-defined]
    return "docstrings" if ast.dump(trees[0]) == ast.dump(trees[1]) else "code"


def docstring_of(node: ast.AST) -> str | None:
    can_have_one = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef)
    return ast.get_docstring(node, clean=False) if can_have_one else None  # type: ignore[arg-type]


def _paths(root: Path, *arguments: str) -> list[str]:
    output = git(root, *arguments)
    if output is None:
        raise FetcherError(f"`git {' '.join(arguments)}` failed in {root}.")
    return [os.fsdecode(path) for path in output.split(b"\0") if path]
