"""One `forward` call of the outermost model: its request is checked on the way in, and its result on the way out."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from ..compat.caches import cache_in, is_static, past_length
from ..compat.compiler import inlined_only
from ..trace.joining import last_positions
from ..trace.outputs import with_trace
from ..trace.source import Source
from .budget import estimate, require_room, require_room_for_encoder
from .early_stop import STOP_EARLY, EarlyStop
from .edit_plan import EditPlan, checked_changes, encoder_text, place_edits, require_inputs_fit
from .editing import Change, Text
from .gathering import Found, Reading, gather, missing, select_late, stock_keywords
from .keywords import CACHED_POINTS, read_request
from .plan import Plan, Want, resolve
from .views import Columns, View


def call_with_capture(model: Any, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    extras = model._capture_site.extra_points
    request = read_request(kwargs, extras)
    edits = place_edits(model, kwargs.get("edits"), generating=False)
    stops_early = kwargs.get(STOP_EARLY, False)
    ours = ("capture", "edits", STOP_EARLY, *(f"output_{point}" for point in extras))
    kwargs = {name: value for name, value in kwargs.items() if name not in ours}
    if request.is_empty() and not edits:
        return gather(model, lambda: forward(model, *args, **kwargs), (), Reading(None))[0]

    plan = resolve(model, request, generating=False)
    kwargs = {name: value for name, value in kwargs.items() if name.removeprefix("output_") not in request.outputs}
    kwargs |= stock_keywords(plan)
    as_tuple = _wants_tuple(model, kwargs)
    if as_tuple and any(want.series.member == "captured" for want in plan):
        raise ValueError("A tuple has no place for what capture or a registered point asks for. Use return_dict=True.")
    if as_tuple and any(want.route != "stock" for want in plan):
        kwargs["return_dict"] = True

    inputs = dict(zip(model._capture_parameters, args, strict=False)) | kwargs
    tensors = _token_tensors(model, inputs)
    reading = _reading(plan, inputs, tensors)
    reading.changes = _changes(edits, reading.shape, tensors)
    if stops_early and EarlyStop.can_serve(plan):
        reading.early_stop = EarlyStop()
    if not torch.compiler.is_dynamo_compiling():
        _require_room(model, plan, reading, tensors)
    outputs, found = gather(model, lambda: forward(model, *args, **kwargs), plan, reading)
    needs_trace = any(not want.series.in_output for want in plan)
    if not plan or not isinstance(outputs, ModelOutput if needs_trace else Mapping):
        if any(want.route != "stock" for want in plan):
            raise TypeError(
                f"{type(model).__name__} returned a {type(outputs).__name__}, which has no place for a selection. "
                "Use a forward that returns a ModelOutput."
            )
        return outputs
    outputs = _with_results(model, outputs, plan, found, tensors)
    return outputs.to_tuple() if as_tuple else outputs


@inlined_only
def _wants_tuple(model: Any, kwargs: dict[str, Any]) -> bool:
    asked = kwargs.get("return_dict")
    return (getattr(model.config, "return_dict", True) if asked is None else asked) is False


@inlined_only
def _token_tensors(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """What the trace needs of the inputs. Copied, because callers reuse their buffers."""
    has_encoder = any(name.startswith("decoder_") for name in model._capture_parameters)
    prefix = "decoder_" if has_encoder else ""
    names = {"token_ids": f"{prefix}input_ids", "mask": f"{prefix}attention_mask"}
    if has_encoder:
        names |= {"encoder_token_ids": "input_ids", "encoder_mask": "attention_mask"}
    tensors = {key: inputs[name].clone() for key, name in names.items() if _has_dims(inputs.get(name), 2)}
    embeds = inputs.get(f"{prefix}inputs_embeds")
    tokens = tensors.get("token_ids", embeds if _has_dims(embeds, 3) else None)
    if tokens is None and has_encoder and _has_dims(inputs.get("labels"), 2):
        tokens = inputs["labels"]
    if tokens is None:
        # The mask of an image or of audio covers something other than the model's tokens.
        return {key: tensor for key, tensor in tensors.items() if key != "mask"}
    tensors["shape"] = tokens.new_empty(tokens.shape[0], tokens.shape[1], 0, dtype=torch.bool)
    if (cache := cache_in(inputs)) is not None:
        tensors["past"] = past_length(cache)
    if "mask" in tensors:
        mask, count = tensors["mask"], tokens.shape[1]
        tensors["read_mask"] = mask[:, -count:]
        if is_static(cache) and mask.shape[1] > count:
            # Its mask may run on to the cache's capacity.
            tensors["read_mask"] = mask[:, tensors["past"] + torch.arange(count, device=mask.device)]
            tensors["length"] = tensors["past"] + count
    return tensors


def _has_dims(value: Any, count: int) -> bool:
    return isinstance(value, Tensor) and value.ndim == count


@inlined_only
def _reading(plan: Plan, inputs: dict[str, Any], tensors: dict[str, Any]) -> Reading:
    if any(want.point in CACHED_POINTS for want in plan) and is_static(cache_in(inputs)):
        raise ValueError("forward cannot find the new keys and values in a static cache. Pass a dynamic one, or none.")
    shape = None if "shape" not in tensors else (tensors["shape"].shape[0], tensors["shape"].shape[1])
    return Reading(shape, {want.key: _columns(want, tensors.get("read_mask"), shape) for want in plan})


@inlined_only
def _changes(edits: EditPlan, shape: tuple[int, int] | None, tensors: dict[str, Any]) -> dict[str, Change]:
    if not edits:
        return {}
    mask = tensors.get("read_mask")
    text = Text(lasts=None if mask is None else last_positions(mask))
    if shape is not None:
        require_inputs_fit(edits, shape[0], text, shape[1])
    return checked_changes(edits, shape, text, encoder_text(tensors.get("encoder_mask")))


def _columns(want: Want, mask: Tensor | None, shape: tuple[int, int] | None) -> Columns:
    tokens = want.series.tokens
    if isinstance(tokens, slice):
        if shape is not None and not torch.compiler.is_dynamo_compiling() and not range(shape[1])[tokens]:
            raise IndexError(f"tokens={tokens} selects nothing: the input has columns 0 to {shape[1] - 1}.")
        return tokens
    if tokens in ("all", "prompt"):
        return None
    return slice(-1, None) if mask is None else last_positions(mask)


@inlined_only
def _require_room(model: Any, plan: Plan, reading: Reading, tensors: dict[str, Any]) -> None:
    if "encoder_token_ids" in tensors:
        require_room_for_encoder(model, plan, tensors["encoder_token_ids"])
    if reading.shape is None:
        return
    batch, read = reading.shape
    queries = {
        key: read if columns is None else len(range(read)[columns]) if isinstance(columns, slice) else 1
        for key, columns in reading.columns.items()
    }
    # A model that declares nothing may use any of several names for one point.
    key_of_decoder = "decoder_{}" if "encoder_token_ids" in tensors else "{}"
    counted = tuple(want for want in plan if want.route == "channel" or want.key == key_of_decoder.format(want.point))
    counted = tuple(want for want in counted if want.series.side != "encoder")
    require_room(estimate(model, counted, batch, queries, read, int(tensors.get("past", 0)) + read), "This capture")


@inlined_only
def _with_results(model: Any, outputs: Any, plan: Plan, found: Found, tensors: dict[str, Any]) -> Any:
    fields: dict[str, Any] = {}
    tensors["values"] = {}
    for want in plan:
        if want.key in found:
            (fields if want.series.in_output else tensors["values"])[want.key] = stock_layout(want, found[want.key])
    for want in {want.point: want for want in plan}.values():
        if want.route == "late":
            _select_in_parts(outputs, want, found)
        if not any(other.point == want.point and other.key in found for other in plan) and not _holds(
            outputs, want.point
        ):
            raise missing(model, want.point)
    return with_trace(outputs, fields, Source(tuple(want.series for want in plan if want.key in found), tensors))


def stock_layout(want: Want, values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Transformers gives router logits as `[batch * tokens, experts]`."""
    if (
        want.point != "router_logits"
        or want.route == "stock"
        or want.series.is_reduced
        or want.series.side != "decoder"
    ):
        return values
    return tuple(value if value is None or value.ndim != 3 else value.flatten(0, 1) for value in values)


def _select_in_parts(outputs: Any, want: Want, done: Found) -> None:
    """Models with several towers return their values under other names, or nested."""
    for name, value in list(outputs.items()):
        if isinstance(value, Mapping):
            _select_in_parts(value, want, {})
        elif name.endswith(want.point) and name not in done and isinstance(value, tuple | list) and value:
            if want.select.tokens != "all":
                raise ValueError(f"{name} follows tokens of its own, so this model takes only tokens='all'.")
            outputs[name] = select_late(want, value, View(want.series, want.select, None, None))


def _holds(outputs: Mapping[str, Any], point: str) -> bool:
    for name, value in outputs.items():
        if isinstance(value, Mapping):
            if _holds(value, point):
                return True
        elif point in name:
            entries = value if isinstance(value, tuple | list) else (value,)
            if any(entry is not None for entry in entries):
                return True
    return False
