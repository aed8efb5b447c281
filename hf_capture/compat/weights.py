"""A model's weights, read without `state_dict()`, which on some CPUs corrupts those that bitsandbytes has repacked."""

from collections.abc import Iterator

from torch import Tensor, nn


def saved_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The parameters and lasting buffers, under the names that `state_dict()` gives them."""
    yield from model.named_parameters(remove_duplicate=False)
    for path, module in model.named_modules(remove_duplicate=False):
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            if name not in module._non_persistent_buffers_set:
                yield f"{path}.{name}".removeprefix("."), buffer
