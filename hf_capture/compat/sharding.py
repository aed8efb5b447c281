"""Transformers' tensor parallelism, in which each process holds a slice of some modules' weights."""

from typing import Any

from torch import Tensor, nn


def tensor_parallel_size(model: Any) -> int:
    return getattr(model, "_tp_size", None) or 1


def tensor_parallel_plan(model: Any) -> dict[str, str]:
    """The style of each path or pattern, if the model is sharded."""
    return dict(model._tp_plan or {}) if tensor_parallel_size(model) > 1 else {}


def mesh_of(model: Any, module: nn.Module) -> Any:
    """Its first axis is the one that the module's weight is split along."""
    return getattr(getattr(module, "weight", None), "device_mesh", None) or model._device_mesh


def gathered(part: Tensor, mesh: Any, axis: int) -> Tensor:
    # Importing it takes about a second.
    from torch.distributed.tensor import DTensor

    whole = DTensor.from_local(part.contiguous(), mesh, _placements(mesh, axis % part.ndim), run_check=False)
    return _arrived(whole.full_tensor())


def own_part(whole: Tensor, mesh: Any, axis: int) -> Tensor:
    from torch.distributed.tensor import DTensor

    shared = DTensor.from_local(whole, mesh, _placements(mesh, None), run_check=False)
    return shared.redistribute(mesh, _placements(mesh, axis % whole.ndim)).to_local()


def _placements(mesh: Any, axis: int | None) -> list[Any]:
    from torch.distributed.tensor import Replicate, Shard

    return [Replicate() if axis is None else Shard(axis), *[Replicate()] * (mesh.ndim - 1)]


def _arrived(tensor: Any) -> Tensor:
    return tensor if type(tensor) is Tensor else tensor.wait()
