"""What a `reduce` gives when it returns several tensors, as `topk` does."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor


class Parts(tuple[Tensor, ...]):
    """A tuple, whose tensors can also be had by their names: `parts.indices` or `parts["indices"]`."""

    names: tuple[str, ...] = ()

    @classmethod
    def of(cls, named: dict[Any, Tensor]) -> "Parts":
        parts = cls(named.values())
        parts.names = tuple(named)
        return parts

    def __getattr__(self, name: str) -> Tensor:
        if name not in self.names:
            raise AttributeError(f"reduce gave several tensors here, named {list(self.names)}. There is no {name!r}.")
        return self[self.names.index(name)]

    def __getitem__(self, key: Any) -> Any:
        return self.__getattr__(key) if isinstance(key, str) else super().__getitem__(key)


def named_parts(value: Any) -> dict[str | None, Any]:
    """A lone tensor has no name."""
    if isinstance(value, Mapping):
        return {str(name): part for name, part in value.items()}
    if not isinstance(value, tuple | list):
        return {None: value}
    names = getattr(value, "names", None) or getattr(value, "__match_args__", None) or map(str, range(len(value)))
    return dict(zip(names, value, strict=True))


def map_parts(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Like `map` over values that have the same parts, and the result has them too."""
    if isinstance(first, Mapping) and first:
        return {name: function(first[name], *(other[name] for other in others)) for name in first}
    if not isinstance(first, tuple | list) or not first:
        return function(first, *others)
    results = [function(*parts) for parts in zip(first, *others, strict=True)]
    if isinstance(first, Parts):
        return Parts.of(dict(zip(first.names, results, strict=True)))
    return type(first)(*results) if hasattr(first, "_make") else type(first)(results)
