"""A call's edits, checked against one model and sorted by the place that they change."""

from typing import Any, NamedTuple

from torch import nn

from ..compat.compiler import at_trace_time_on_model, inlined_only
from ..points.model import Model
from ..points.paths import module_at, points_matching
from ..points.point import Point
from ..trace.tokens import counts_from_end
from .edits import Edit
from .select import checked_heads


class Placed(NamedTuple):
    point: Point
    edits: tuple[Edit, ...]


EditPlan = tuple[Placed, ...]


@inlined_only
def place_edits(model: Model, edits: Any, *, generating: bool) -> EditPlan:
    edits = () if edits is None else (edits,) if isinstance(edits, Edit) else edits
    if not isinstance(edits, list | tuple) or not all(isinstance(edit, Edit) for edit in edits):
        raise TypeError(f"edits takes a list of Steer, Ablate and Patch, or Apply for any function, not {edits!r}.")
    placed: dict[str, Placed] = {}
    for edit in edits:
        for fields, widths in _find_points(model, edit.path, edit.heads is not None):
            point = Point(*fields)
            _check(edit, point.side, point.heads, generating)
            if widths:
                require_width(edit, widths)
            earlier = placed[point.key].edits if point.key in placed else ()
            placed[point.key] = Placed(point, (*earlier, edit))
    return tuple(placed.values())


@inlined_only
def require_rows_fit(plan: EditPlan, batch: int) -> None:
    """`batch` counts prompts, before beams repeat them."""
    for one in plan:
        for edit in one.edits if one.point.side else ():
            for name, tensor in edit.tensors().items():
                if len(tensor) not in (1, batch):
                    raise wrong_rows(edit, name, len(tensor), batch)


def require_width(edit: Edit, widths: Any) -> None:
    for name, tensor in edit.tensors().items():
        if name != "strength" and tensor.shape[-1] not in widths:
            expected = " or ".join(map(str, sorted(widths)))
            raise ValueError(
                f"The last axis of {name} in {edit} is {tensor.shape[-1]} wide, and {expected} is expected."
            )


def wrong_rows(edit: Edit, name: str, rows: int, batch: int) -> ValueError:
    return ValueError(f"{name} in {edit} has {rows} rows, and the input has {batch}. Give one, or one for each row.")


def _check(edit: Edit, side: str | None, heads: int | None, generating: bool) -> None:
    tokens = edit.tokens
    if not generating and tokens == "generated":
        raise ValueError(f"{edit} selects nothing in a forward pass. Use 'all', 'last' or a slice.")
    if generating and not side:
        raise ValueError(f"{edit.path} is not part of the decoder or the encoder. Edit it in a forward pass.")
    if side == "encoder" and tokens == "generated":
        raise ValueError(f"{edit} selects nothing, because the encoder reads no generated token.")
    if generating and side != "encoder" and counts_from_end(tokens):
        raise ValueError(
            f"{edit} counts from the end of the text, which generate does not know in time. "
            "Use 'last_prompt', 'generated' or positions from 0."
        )
    if heads is not None:
        checked_heads(edit.path, edit.heads or (), heads)
        values = edit.tensors().get("values")
        if values is not None and values.shape[2] not in (1, len(edit.heads or ()), heads):
            raise ValueError(
                f"{edit} has values for {values.shape[2]} heads. Give those that it names, or all {heads}."
            )


@at_trace_time_on_model
def _find_points(model: Model, pattern: str, with_heads: bool) -> tuple[Any, ...]:
    """Each point that matches, and the widths that its value may have."""
    table, found = model._capture_table, []
    for point in points_matching(model, pattern, None):
        module = module_at(model, point.module)
        widths = _widths(module, table.sizes.width)
        if with_heads:
            point = _heads_inside(model, point.module)
            module = module_at(model, point.module)
            widths = tuple(filter(None, [getattr(module, "v_head_dim", getattr(module, "head_dim", None))]))
        found.append((tuple(point), widths))
    return tuple(found)


def _heads_inside(model: Model, path: str) -> Point:
    attending = [point for point in model._capture_table.points.values() if point.slot == "head_outputs"]
    inside = [point for point in attending if f"{point.module}.".startswith(f"{path}.")]
    if len(inside) != 1:
        advice = f"Name one, such as {(inside or attending)[0].module!r}." if attending else "This model has none."
        raise ValueError(
            f"heads needs a module that uses Transformers' attention interface, and {path} is not one. {advice}"
        )
    return inside[0]


def _widths(module: nn.Module, hidden_size: int | None) -> tuple[int, ...]:
    """What the module's output may be as wide as. A module with no weights could give anything."""
    names = ("out_features", "nf", "embedding_dim")
    if own := [getattr(module, name) for name in names if isinstance(getattr(module, name, None), int)]:
        return (own[0],)
    weights = list(module.parameters())
    if len(weights) in (1, 2) and all(weight.ndim == 1 for weight in weights):
        return (len(weights[0]),)
    sizes = {size for weight in weights for size in weight.shape}
    # A block, an attention module or an MLP returns to the residual stream, which both its ends are as wide as.
    is_residual = next(module.children(), None) is not None and hidden_size in sizes
    return (hidden_size,) if is_residual and hidden_size and _ends_in(module, hidden_size) else ()


def _ends_in(module: nn.Module, width: int) -> bool:
    *_, last = (one for one in module.modules() if next(one.parameters(recurse=False), None) is not None)
    return _widths(last, None) == (width,) and not isinstance(last, nn.Embedding)
