"""Compiling each kind of block once: a step's graph is cut between its blocks, and equal pieces share their code.

A graph that cannot be cut safely, or that repeats too little, is left whole.
"""

import operator
import re
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from ..compat import fakes
from ..compat.compiler import Backend, example_value, module_paths, write_count

# Above this share of the graph, the distinct pieces take as long to compile as the whole.
MOST_DISTINCT = 0.6

_NUMBERED = re.compile(r"(\.\d+|\[\d+\])(?=$|[.\[])")


class _Piece:
    """Consecutive nodes, as a graph of their own."""

    def __init__(self, nodes: list[fx.Node], symbols: dict[Any, fx.Node]) -> None:
        self.nodes = _with_arithmetic(nodes)
        inside = set(self.nodes)
        read = dict.fromkeys(one for node in self.nodes for one in node.all_input_nodes if one not in inside)
        sizes = dict.fromkeys(symbols.get(one) for node in read for one in fakes.symbols_in(example_value(node)))
        self.inputs: list[fx.Node] = [node for node in read | sizes if node is not None]
        self.outputs = [node for node in nodes if not inside.issuperset(node.users)]

    def signature(self, copied: set[fx.Node]) -> Hashable:
        """Equal for pieces that do the same to inputs of the same kinds."""
        numbers = {node: (number,) for number, node in enumerate([*self.inputs, *self.nodes])}
        return (
            tuple(fakes.describe(example_value(node), as_contiguous=node in copied) for node in self.inputs),
            tuple(
                (
                    node.op,
                    node.target,
                    repr(fx.node.map_arg((node.args, node.kwargs), lambda one: {"node": numbers[one]})),
                )
                for node in self.nodes
            ),
            tuple(numbers[node] for node in self.outputs),
        )

    def is_safe(self, copied: set[fx.Node]) -> bool:
        """A piece hands on contiguous tensors, so that the next one's strides are certain. That may copy them."""
        if not all(fakes.is_plain(example_value(node)) for node in self.inputs + self.outputs):
            return False
        if any(not isinstance(example_value(node), Tensor) or _is_written(node) for node in self.outputs):
            return False
        memory = [fakes.memory_of(example_value(node)) for node in self.inputs]
        if any(_is_written(node) and memory.count(own) > 1 for node, own in zip(self.inputs, memory, strict=True)):
            return False
        # `x.contiguous().add_(1)` would begin to change `x`.
        return all(example_value(node).is_contiguous() for node in self.inputs if node in copied) or not any(
            _is_written(node) and fakes.memory_of(example_value(node)) not in memory for node in self.nodes
        )

    def compile(self, root: fx.GraphModule, copied: set[fx.Node], backend: Backend) -> Callable[..., Any]:
        graph = fx.Graph()
        made: dict[fx.Node, fx.Node] = {}
        examples = [fakes.fresh(example_value(node), as_contiguous=node in copied) for node in self.inputs]
        # Names are part of the compile cache's key, and Dynamo's depend on the rest of the graph.
        for node in self.inputs:
            made[node] = graph.placeholder(f"input_{len(made)}")
        for node in self.nodes:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), made.__getitem__)
            made[node] = graph.create_node(node.op, node.target, args, kwargs, f"node_{len(made)}")
        for node, copy in made.items():
            copy.meta = dict(node.meta) if node.op != "placeholder" else {"example_value": example_value(node)}
        graph.output(tuple(graph.call_method("contiguous", (made[node],)) for node in self.outputs))
        return backend(fx.GraphModule(root, graph), examples)


def compile_by_blocks(module: fx.GraphModule, example_inputs: Sequence[Any], backend: Backend) -> Callable[..., Any]:
    _drop_idle_nodes(module)
    nodes = list(module.graph.nodes)
    if torch.is_grad_enabled() or not all(map(_allows_cuts, nodes)):
        return backend(module, example_inputs)
    runs = _runs(nodes)
    symbols = {fakes.symbol_of(example_value(node)): node for node in reversed(nodes) if node.op == "placeholder"}
    pieces = [_Piece(run, symbols) for run in runs]
    copied = {node for piece in pieces for node in piece.outputs}
    if not all(piece.is_safe(copied) for piece in pieces):
        return backend(module, example_inputs)
    signatures = [piece.signature(copied) for piece in pieces]
    distinct = dict(zip(signatures, pieces, strict=True))
    if not runs or sum(len(piece.nodes) for piece in distinct.values()) > MOST_DISTINCT * sum(map(len, runs)):
        return backend(module, example_inputs)
    compiled = {signature: piece.compile(module, copied, backend) for signature, piece in distinct.items()}
    return _joined(nodes, pieces, [compiled[signature] for signature in signatures])


def _joined(nodes: list[fx.Node], pieces: list[_Piece], compiled: list[Callable[..., Any]]) -> Callable[..., Any]:
    """One function that calls the pieces in order, and does what belongs to none of them itself."""
    graph = fx.Graph()
    made: dict[fx.Node, fx.Node] = {}

    def copy_of(node: fx.Node) -> fx.Node:
        if node not in made:
            made[node] = graph.node_copy(node, copy_of)
        return made[node]

    functions = graph.placeholder("functions")
    for node in nodes:
        if node.op == "placeholder":
            made[node] = graph.placeholder(node.name)
    for number, piece in enumerate(pieces):
        function = graph.call_function(operator.getitem, (functions, number))
        results = graph.call_method("__call__", (function, *map(copy_of, piece.inputs)))
        for index, node in enumerate(piece.outputs):
            made[node] = graph.call_function(operator.getitem, (results, index))
    copy_of(nodes[-1])
    return partial(fx.GraphModule({}, graph).forward, compiled)


def _runs(nodes: list[fx.Node]) -> list[list[fx.Node]]:
    """What comes before the blocks, each block with what leads up to it, and what comes after them."""
    runs: list[list[fx.Node]] = []
    between: list[fx.Node] = []
    latest = None
    for node in nodes:
        if _is_outside(node):
            continue
        between.append(node)
        if (block := _block_of(node)) is None:
            continue
        if latest is None:
            runs.append(between[:-1])
            between = between[-1:]
        if block != latest:
            runs.append([])
        runs[-1] += between
        between, latest = [], block
    return [run for run in (*runs, between) if run]


def _block_of(node: fx.Node) -> str | None:
    """The outermost numbered module that the node is in."""
    for path in module_paths(node):
        if (number := _NUMBERED.search(path)) is not None:
            return path[: number.end()]
    return None


def _is_outside(node: fx.Node) -> bool:
    """Splitting an input and stacking the results gain nothing from compiling, and would make the blocks differ."""
    if node.op in ("placeholder", "output") or _is_arithmetic(node):
        return True
    if node.target is torch.stack:
        return bool(node.users) and all(user.op == "output" for user in node.users) and not _touches_written(node)
    source = node.args[0] if node.target is operator.getitem else node
    return isinstance(source, fx.Node) and source.target == "unbind" and _reads_only_inputs(source)


def _reads_only_inputs(node: fx.Node) -> bool:
    return all(one.op == "placeholder" for one in node.all_input_nodes) and not _touches_written(node)


def _is_arithmetic(node: fx.Node) -> bool:
    """On the sizes that vary. Each piece works these out again."""
    return fakes.is_symbolic(example_value(node)) and (
        node.op == "placeholder" or (bool(node.all_input_nodes) and all(map(_is_arithmetic, node.all_input_nodes)))
    )


def _with_arithmetic(nodes: list[fx.Node]) -> list[fx.Node]:
    ordered: dict[fx.Node, None] = {}

    def add(node: fx.Node) -> None:
        for one in node.all_input_nodes:
            if one.op != "placeholder" and _is_arithmetic(one):
                add(one)
        ordered[node] = None

    for node in nodes:
        add(node)
    return list(ordered)


def _is_written(node: fx.Node) -> bool:
    return isinstance(value := example_value(node), Tensor) and write_count(value) > 0


def _touches_written(node: fx.Node) -> bool:
    return any(map(_is_written, node.all_input_nodes))


def _allows_cuts(node: fx.Node) -> bool:
    """A switch of mode would have to last across a cut, and a size that depends on values to be known across it."""
    return not fakes.switches_mode(node) and not fakes.depends_on_values(example_value(node))


def _drop_idle_nodes(module: fx.GraphModule) -> None:
    for node in reversed(module.graph.nodes):
        if fakes.does_nothing(node) or (not node.users and node.op != "placeholder" and _is_arithmetic(node)):
            module.graph.erase_node(node)
    module.recompile()
