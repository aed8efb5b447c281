"""A call's edits, checked against one model and sorted by the place that they change."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..compat.compiler import at_trace_time, inlined_only
from ..trace.joining import last_positions
from .editing import (
    Change,
    CheckedChange,
    GivenChange,
    Target,
    Text,
    require_positions,
    require_width,
    terms,
    wrong_rows,
)
from .edits import Edit
from .paths import modules_by_path, side_of, tap_matching
from .views import checked_heads


class Placed(NamedTuple):
    target: Target
    side: str  # "decoder", "head" for the output layer, "encoder", or "" for a tower
    # The same module in every layer. A step takes terms for all of them, so that a sweep over layers compiles once.
    siblings: tuple[str, ...]
    edits: tuple[Edit, ...]


class StepTerms(NamedTuple):
    # One string, because a step looks through its inputs and checks each constant in them.
    paths: str  # one on each line
    heads: int | None
    keep: Tensor  # [paths, batch, tokens, ...]
    shift: Tensor


EditPlan = tuple[Placed, ...]


@inlined_only
def place_edits(model: Any, edits: Any, *, generating: bool) -> EditPlan:
    edits = () if edits is None else (edits,) if isinstance(edits, Edit) else edits
    if not isinstance(edits, list | tuple) or not all(isinstance(edit, Edit) for edit in edits):
        raise TypeError(f"edits takes a list of Steer, Ablate and Patch, not {edits!r}.")
    placed: dict[str, Placed] = {}
    for edit in edits:
        for path, side, heads, widths, siblings in _find_targets(model, edit.path, edit.heads is not None):
            _check(edit, side, heads, generating)
            if widths:
                require_width(edit, widths)
            target = Target(path, heads)
            earlier = placed[target.key].edits if target.key in placed else ()
            placed[target.key] = Placed(target, side, siblings, (*earlier, edit))
    return tuple(placed.values())


@inlined_only
def require_inputs_fit(plan: EditPlan, batch: int | None, text: Text | None, tokens: int = 0) -> None:
    """Checks rows if `batch` is given, which counts prompts before beams repeat them, and positions if `text` is."""
    for one in plan:
        for edit in one.edits if one.side else ():
            for name, tensor in edit.tensors().items():
                if batch is not None and len(tensor) not in (1, batch):
                    raise wrong_rows(edit, name, len(tensor), batch)
            if text is not None and one.side != "encoder":
                require_positions(edit, text, tokens)


@inlined_only
def checked_changes(plan: EditPlan, shape: tuple[int, int] | None, text: Text, encoded: Text) -> dict[str, Change]:
    return {
        one.target.key: CheckedChange(one.target, shape, one.edits, text)
        if one.side in ("decoder", "head")
        else CheckedChange(one.target, None, one.edits, encoded if one.side else Text())
        for one in plan
    }


def encoder_text(mask: Tensor | None) -> Text:
    return Text(lasts=None if mask is None or mask.ndim != 2 else last_positions(mask))


def is_alike_at_each_step(plan: EditPlan) -> bool:
    """Whether every generated token gets the same terms."""
    edits = [edit for one in plan for edit in one.edits]
    return all(
        isinstance(edit.tokens, str) and all(tensor.shape[1] == 1 for tensor in edit.tensors().values())
        for edit in edits
    )


def step_terms(plan: EditPlan, text: Text, batch: int, tokens: int, device: torch.device) -> tuple[StepTerms, ...]:
    groups: dict[tuple[Any, ...], dict[str, tuple[Tensor, Tensor]]] = {}
    for one in plan:
        made = terms(one.target, one.edits, text, batch, tokens, device)
        groups.setdefault((one.siblings, one.target.heads), {})[one.target.path] = made
    stacked = []
    for (siblings, heads), members in groups.items():
        widths = {shift.shape[-1] for _, shift in members.values()} - {1}
        parts = [(siblings, members)] if len(widths) < 2 else [((path,), {path: members[path]}) for path in members]
        stacked += [_stacked(paths, heads, edited) for paths, edited in parts]
    return tuple(stacked)


def given_changes(given: tuple[StepTerms, ...], shape: tuple[int, int] | None) -> dict[str, Change]:
    changes: dict[str, Change] = {}
    for group in given:
        for path, keep, shift in zip(group.paths.split("\n"), group.keep.unbind(), group.shift.unbind(), strict=True):
            target = Target(path, group.heads)
            changes[target.key] = GivenChange(target, shape, keep, shift)
    return changes


def _stacked(paths: tuple[str, ...], heads: int | None, edited: dict[str, tuple[Tensor, Tensor]]) -> StepTerms:
    like_keep, widest = max(edited.values(), key=lambda made: made[1].shape[-1])
    dtype = torch.float64 if any(shift.dtype == torch.float64 for _, shift in edited.values()) else torch.float32
    keep, shift = (
        like_keep.new_ones(len(paths), *like_keep.shape),
        widest.new_zeros(len(paths), *widest.shape, dtype=dtype),
    )
    for path, made in edited.items():
        keep[paths.index(path)], shift[paths.index(path)] = made
    return StepTerms("\n".join(paths), heads, keep, shift)


def _check(edit: Edit, side: str, heads: int | None, generating: bool) -> None:
    tokens = edit.tokens
    if not generating and tokens == "generated":
        raise ValueError(f"{edit} selects nothing in a forward pass. Use 'all', 'last' or a slice.")
    if generating and not side:
        raise ValueError(f"{edit.path} is not part of the decoder or the encoder. Edit it in a forward pass.")
    if side == "encoder" and tokens == "generated":
        raise ValueError(f"{edit} selects nothing, because the encoder reads no generated token.")
    counts_from_end = tokens == "last" or (isinstance(tokens, slice) and min(tokens.start or 0, tokens.stop or 0) < 0)
    if generating and side != "encoder" and counts_from_end:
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


@at_trace_time
def _find_targets(model: Any, pattern: str, with_heads: bool) -> tuple[Any, ...]:
    """For each module that matches: its path, side, number of heads, possible widths, and siblings."""
    modules, site, found = modules_by_path(model), model._capture_site, []
    for path in tap_matching(model, modules, pattern, None):
        side = side_of(model, path, modules)
        heads, widths = None, _widths(modules[path], site.sizes.width)
        if with_heads:
            path = _attention_inside(path, modules)
            field = site.fields.get(f"{side}_attentions") or site.fields.get("attentions")
            heads = getattr(modules[path], "num_heads", None) or (field and side and field.heads) or site.sizes.heads
            widths = tuple(
                filter(None, [getattr(modules[path], "v_head_dim", getattr(modules[path], "head_dim", None))])
            )
        segments = path.split(".")
        if (layer := next((index for index, one in enumerate(segments) if one.isdecimal()), None)) is not None:
            segments[layer] = "*"
        siblings = tuple(tap_matching(model, modules, ".".join(segments), None))
        found.append((path, side, heads, widths, siblings))
    return tuple(found)


def _attention_inside(path: str, modules: dict[str, nn.Module]) -> str:
    attending = [name for name, one in modules.items() if getattr(vars(one).get("_capture_site"), "weight_points", ())]
    inside = [name for name in attending if f"{name}.".startswith(f"{path}.")]
    if len(inside) != 1:
        advice = f"Name one, such as {(inside or attending)[0]!r}." if attending else "This model has none."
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
