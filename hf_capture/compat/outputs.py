"""torch's pytrees, through which libraries map over a model's output."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree

_TENSOR = object()


def register_container(cls: type, flatten: Callable[..., Any], unflatten: Callable[..., Any]) -> None:
    def flatten_with_keys(value: Any) -> Any:
        children, context = flatten(value)
        return [(_pytree.SequenceKey(index), child) for index, child in enumerate(children)], context

    name = f"{cls.__module__}.{cls.__name__}.{id(cls)}"
    _pytree.register_pytree_node(
        cls, flatten, unflatten, serialized_type_name=name, flatten_with_keys_fn=flatten_with_keys
    )


def map_tensors(change: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    return _pytree.tree_map_only(torch.Tensor, change, tree)


def leaves_of(tree: Any) -> tuple[list[torch.Tensor], Any]:
    """The tensors in nested containers, and all the rest."""
    leaves, spec = _pytree.tree_flatten(tree)
    rest = [_TENSOR if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)], (rest, spec)


def with_leaves(structure: Any, tensors: list[torch.Tensor]) -> Any:
    (rest, spec), following = structure, iter(tensors)
    return _pytree.tree_unflatten([next(following) if leaf is _TENSOR else leaf for leaf in rest], spec)
