"""Which files use which: through imports, through conftest.py, and by naming a file in a string."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

from .changes import parse
from .reading import Import, References, read_references

# A file's doctests may import more than the file does, so they are a node of their own.
DOCTESTS = " (doctests)"


def is_test_file(path: str) -> bool:
    name = path.rpartition("/")[2]
    return (
        path.startswith("tests/") and name.endswith(".py") and (name.startswith("test_") or name.endswith("_test.py"))
    )


class Graph:
    def __init__(
        self, root: Path, present: set[str], deleted: set[str], is_optional: Callable[[str, str], bool]
    ) -> None:
        """Where `is_optional(importer, imported)`, an import in a function reaches only that function's callers."""
        self._known = present | deleted
        sources = sorted(path for path in present if path.endswith(".py"))
        self._references = {path: read_references(parse((root / path).read_bytes(), path), path) for path in sources}
        self._named: dict[str, set[str]] = defaultdict(set)
        self._inside: dict[str, set[str]] = defaultdict(set)
        for path in self._known:
            parts = path.split("/")
            for count in range(1, len(parts) + 1):
                self._named["/".join(parts[-count:])].add(path)
                self._inside["/".join(parts[: count - 1])].add(path)
        self.users: dict[str, set[str]] = defaultdict(set)
        for path, references in self._references.items():
            self._add(path, references, is_optional)

    def has_doctests(self, path: str) -> bool:
        return path in self._references and self._references[path].doctest_imports is not None

    def is_named(self, path: str) -> bool:
        """Whether some file names this one itself, and not just its folder."""
        texts = {text for references in self._references.values() for text in references.strings}
        return any(path in self._named[text] for text in texts & self._named.keys())

    def chains_from(self, changed: str) -> Iterator[list[str]]:
        """The shortest chain from the file to each of its users, nearest first."""
        chains, queue = {changed: [changed]}, deque([changed])
        while queue:
            yield chains[used := queue.popleft()]
            for user in sorted(self.users[used] - chains.keys()):
                chains[user] = [*chains[used], user]
                queue.append(user)

    def _add(self, path: str, references: References, is_optional: Callable[[str, str], bool]) -> None:
        for one in references.imports:
            for used in self._files_for(one, path):
                is_called_by_name = one.function is not None and not one.function.startswith("__")
                if is_called_by_name and is_optional(path, used):
                    self.users[used] |= self._callers(str(one.function)) | {path + DOCTESTS}
                else:
                    self.users[used].add(path)
        for used in {*self._files_named(references, path), *self._loaded_before(path)}:
            self.users[used].add(path)
        if references.doctest_imports is not None:
            for used in {path, *(file for one in references.doctest_imports for file in self._files_for(one, path))}:
                self.users[used].add(path + DOCTESTS)

    def _callers(self, function: str) -> set[str]:
        return {path for path, one in self._references.items() if function in one.names or function in one.strings}

    def _files_for(self, one: Import, importer: str, seen: frozenset[Import] = frozenset()) -> Iterator[str]:
        # A script, or a test outside a package, can import its neighbours.
        for folder in ("", importer.rpartition("/")[0] + "/"):
            if folder and f"{folder}__init__.py" in self._known and not importer.startswith(("utils/", "examples/")):
                continue
            parts = [*one.module.split("."), *([one.name] if one.name else [])]
            for count in range(1, len(parts) + 1):
                yield from self._files_of(folder + "/".join(parts[:count]))
        for package in self._files_of(one.module.replace(".", "/")) if one not in seen else ():
            lazy = self._references[package].lazy if package in self._references else {}
            for name in lazy if one.name is None else lazy.keys() & {one.name}:
                yield from self._files_for(Import(lazy[name], name), package, seen | {one})

    def _files_of(self, stem: str) -> list[str]:
        return [path for path in (f"{stem}.py", f"{stem}/__init__.py") if path in self._known]

    def _files_named(self, references: References, path: str) -> Iterator[str]:
        for text in references.strings:
            if "." in text:
                # A bare name of a Python file is too common to mean a certain one, unless a test says it.
                named = self._named.get(text, set())
                yield from (one for one in named if path.startswith("tests/") or not one.endswith(".py"))
                yield from self._files_of(text.replace(".", "/"))
            if is_test_file(path) and text.strip("/"):
                yield from self._inside.get(text.rstrip("/"), ())

    def _loaded_before(self, path: str) -> Iterator[str]:
        """The packages around a file, and for a test each conftest.py above it."""
        names = ("__init__.py", "conftest.py") if is_test_file(path) else ("__init__.py",)
        candidates = (str(folder / name) for folder in PurePosixPath(path).parents for name in names)
        return (candidate for candidate in candidates if candidate in self._known and candidate != path)
