"""What one Python file refers to, read from its syntax tree."""

import ast
import re
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from .changes import docstring_of

_IMPORT_IN_TEXT = re.compile(r"(?:^|;|>>>)[ \t]*(?:from ([\w.]+) import ([\w, *]+)|import ([\w., ]+))", re.MULTILINE)


class Import(NamedTuple):
    module: str
    # `None` when the whole module is taken, and so any of its names may be used.
    name: str | None
    # The function that has to run for the import to happen.
    function: str | None = None


@dataclass
class References:
    imports: list[Import] = field(default_factory=list)
    # `None` when the file has no doctest.
    doctest_imports: list[Import] | None = None
    # For a package with a module-level `__getattr__`: where each name is loaded from.
    lazy: dict[str, str] = field(default_factory=dict)
    strings: set[str] = field(default_factory=set)
    names: set[str] = field(default_factory=set)


def read_references(tree: ast.Module, path: str) -> References:
    found, package = References(), path.split("/")[:-1]
    is_lazy = any(isinstance(node, ast.FunctionDef) and node.name == "__getattr__" for node in tree.body)

    def absolute(module: str, level: int) -> str:
        return ".".join(filter(None, [*(package[: len(package) - level + 1] if level else ()), module]))

    stack: list[tuple[ast.AST, str | None]] = [(tree, None)]
    while stack:
        node, function = stack.pop()
        children = list(ast.iter_child_nodes(node))
        if isinstance(node, ast.Name | ast.Attribute):
            found.names.add(node.id if isinstance(node, ast.Name) else node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            found.strings.add(node.value)
            # Code that a test hands to a new process.
            found.imports += _imports_in(node.value)
        elif isinstance(node, ast.Import):
            found.imports += [Import(alias.name, None, function) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = absolute(node.module or "", node.level)
            found.imports += [Import(module, None if one.name == "*" else one.name, function) for one in node.names]
        elif isinstance(node, ast.Call | ast.List | ast.Tuple):
            words = [_text(item) for item in (node.args if isinstance(node, ast.Call) else node.elts)]
            programs = [name for flag, name in pairwise(words) if flag == "-m" and name]
            found.imports += [Import(name, "__main__") for name in programs]
            children = [child for child in children if _text(child) not in programs]
        elif is_lazy and isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test):
            for line in (line for line in node.body if isinstance(line, ast.ImportFrom)):
                found.lazy |= {one.asname or one.name: absolute(line.module or "", line.level) for one in line.names}
            children = [*node.orelse]
        elif is_lazy and isinstance(node, ast.Dict) and function is None:
            for name, module in zip(map(_text, node.keys), map(_text, node.values), strict=True):
                if name and module:
                    found.lazy[name] = absolute(module.lstrip("."), len(module) - len(module.lstrip(".")))
            children = []
        elif (docstring := docstring_of(node)) is not None:
            children.remove(node.body[0])  # type: ignore[attr-defined]
            if ">>>" in docstring:
                found.doctest_imports = (found.doctest_imports or []) + _imports_in(docstring)
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            function = function or node.name
        stack += [(child, function) for child in children]
    return found


def _text(node: ast.AST | None) -> str:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def _imports_in(text: str) -> list[Import]:
    imports = []
    for module, names, modules in _IMPORT_IN_TEXT.findall(text) if "import " in text else ():
        for name in (part.split()[0] for part in (names or modules).split(",") if part.strip()):
            imports.append(Import(module, None if name == "*" else name) if module else Import(name, None))
    return imports
