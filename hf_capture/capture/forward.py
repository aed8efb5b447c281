"""One `forward` call of the outermost model: its request is checked on the way in, and its result on the way out."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from ..compat.caches import cache_in, is_static, past_length
from ..compat.compiler import inlined_only, is_exporting
from ..compat.modules import is_compiled_in_place, is_compiled_wrapper
from ..points.model import Model
from ..points.paths import modules_by_path
from ..request.keywords import read_request
from ..request.memory import estimate, require_room, require_room_for_encoder
from ..request.placing import EditPlan, place_edits, require_rows_fit
from ..request.plan import Capture, Plan, resolve
from ..trace.indices import PerRow
from ..trace.outputs import with_trace
from ..trace.source import Source
from ..trace.tokens import Text, chosen_by, is_everything, parts_of, require_tokens_fit
from .cursor import Cursor, require_positions_fit
from .early_stop import STOP_EARLY, EarlyStop
from .editing import changes_for
from .gradients import Gradients
from .passes import Pass, Values, missing, run_pass, select_late, stock_keywords
from .views import Columns, View


def call_with_capture(model: Model, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if kwargs.get("differentiable"):
        return _call_differentiable(model, forward, args, kwargs)
    return _call(model, forward, args, kwargs, None)


@torch.compiler.disable
def _call_differentiable(model: Model, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """A compiled graph has no gradient at a value that it goes on from."""
    if read_request(kwargs, model._capture_table.extra_points).is_empty():
        raise ValueError("differentiable=True gives gradients at what is captured, and nothing is. Pass capture=.")
    for path, module in model.named_modules():
        if path and (is_compiled_in_place(module) or is_compiled_wrapper(module)):
            raise ValueError(
                f"You have compiled {path}, and a compiled graph has no gradients at the values inside it. "
                "Use differentiable=True on a model whose modules are not compiled one by one."
            )
    gradients = Gradients()
    given = {name: kwargs[name] for name in kwargs if name.endswith("inputs_embeds") and kwargs[name] is not None}
    embeds = {name: gradients.anchored(one) for name, one in given.items()}
    return _call(model, forward, args, kwargs | embeds, gradients)


def _call(
    model: Model, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any], gradients: Gradients | None
) -> Any:
    extras = model._capture_table.extra_points
    request = read_request(kwargs, extras)
    edits = place_edits(model, kwargs.get("edits"), generating=False)
    stops_early = kwargs.get(STOP_EARLY, False)
    ours = ("capture", "edits", "differentiable", STOP_EARLY, *(f"output_{point}" for point in extras))
    kwargs = {name: value for name, value in kwargs.items() if name not in ours}
    if request.is_empty() and not edits:
        return run_pass(model, Pass(), lambda: forward(model, *args, **kwargs))[0]

    plan = resolve(model, request, generating=False, differentiable=gradients is not None)
    kwargs = {name: value for name, value in kwargs.items() if name.removeprefix("output_") not in request.outputs}
    kwargs |= stock_keywords(plan)
    as_tuple = _wants_tuple(model, kwargs)
    if as_tuple and (gradients is not None or any(capture.series.member == "captured" for capture in plan)):
        raise ValueError("A tuple has no place for a trace, or for what capture asks for. Use return_dict=True.")
    if as_tuple and any(capture.route != "stock" for capture in plan):
        kwargs["return_dict"] = True

    inputs = dict(zip(model._capture_parameters, args, strict=False)) | kwargs
    tensors = _token_tensors(model, inputs)
    this = _pass_for(model, plan, edits, inputs, tensors)
    if gradients is not None:
        this.gradients, this.hooked = gradients, _embeddings(model)
    if stops_early and EarlyStop.can_serve(plan):
        this.early_stop = EarlyStop()
    if not torch.compiler.is_dynamo_compiling():
        _require_room(model, plan, this, tensors)
    outputs, found = run_pass(model, this, lambda: forward(model, *args, **kwargs))
    needs_trace = any(not capture.series.in_output for capture in plan)
    if not plan or not isinstance(outputs, ModelOutput if needs_trace else Mapping):
        if any(capture.route != "stock" for capture in plan):
            raise TypeError(
                f"{type(model).__name__} returned a {type(outputs).__name__}, which has no place for a selection. "
                "Use a forward that returns a ModelOutput."
            )
        return outputs
    if gradients is not None:
        gradients.close(found, outputs)
    outputs = _with_results(model, outputs, this, found, tensors)
    return outputs.to_tuple() if as_tuple else outputs


def _embeddings(model: Model) -> tuple[str, ...]:
    return tuple(path for path, module in modules_by_path(model).items() if isinstance(module, torch.nn.Embedding))


@inlined_only
def _wants_tuple(model: Model, kwargs: dict[str, Any]) -> bool:
    asked = kwargs.get("return_dict")
    return (getattr(model.config, "return_dict", True) if asked is None else asked) is False


@inlined_only
def _token_tensors(model: Model, inputs: dict[str, Any]) -> dict[str, Any]:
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
        if is_static(cache):
            tensors["is_static"] = True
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
def _pass_for(model: Model, plan: Plan, edits: EditPlan, inputs: dict[str, Any], tensors: dict[str, Any]) -> Pass:
    shape = None if "shape" not in tensors else (tensors["shape"].shape[0], tensors["shape"].shape[1])
    text = Text(None, tensors.get("read_mask"))
    this = Pass(plan, shape, {capture.key: _columns(capture, text, shape) for capture in plan})
    this.cache = cache_in(inputs)
    if (encoded := tensors.get("encoder_token_ids")) is not None:
        this.encoder_shape = encoded.shape[0], encoded.shape[1]
    if shape is not None and not isinstance(past := tensors.get("past", 0), Tensor):
        this.end = past + shape[1]
    if edits:
        cursor = Cursor(text, shape)
        cursor.key_text, cursor.has_padded_keys = Text(None, tensors.get("mask")), "is_static" in tensors
        cursor.end = None if shape is None else tensors.get("past", 0) + shape[1]
        this.makes_cache = _makes_cache(model, inputs)
        if shape is not None:
            require_rows_fit(edits, shape[0])
            require_positions_fit(edits, cursor, shape[1])
        this.changes = changes_for(
            model, edits, cursor, Cursor(Text(None, tensors.get("encoder_mask")), this.encoder_shape)
        )
    return this


@inlined_only
def _makes_cache(model: Model, inputs: dict[str, Any]) -> bool:
    asked = inputs.get("use_cache")
    asked = getattr(model.config.get_text_config(), "use_cache", False) if asked is None else asked
    return bool(asked) and not (model.training and model.is_gradient_checkpointing)


def _columns(capture: Capture, text: Text, shape: tuple[int, int] | None) -> Columns:
    tokens = capture.series.tokens
    if (
        shape is None
        and not isinstance(tokens, str | slice)
        and not all(isinstance(one, int) for one in parts_of(tokens))
    ):
        raise ValueError(f"The input does not show its tokens, so {capture.key} takes only positions or a slice.")
    if shape is not None and not (torch.compiler.is_dynamo_compiling() and isinstance(tokens, PerRow)):
        require_tokens_fit(tokens, "tokens", *shape)
    chosen = chosen_by(tokens, text, None if shape is None else shape[1])
    may_check = isinstance(chosen, slice) and not torch.compiler.is_dynamo_compiling()
    if may_check and shape is not None and not torch.arange(shape[1])[chosen].numel():
        raise IndexError(f"tokens={chosen} selects nothing: the input has columns 0 to {shape[1] - 1}.")
    return None if is_everything(chosen) else chosen


@inlined_only
def _require_room(model: Model, plan: Plan, this: Pass, tensors: dict[str, Any]) -> None:
    if "encoder_token_ids" in tensors:
        require_room_for_encoder(model, plan, tensors["encoder_token_ids"])
    if this.shape is None:
        return
    batch, read = this.shape
    queries = {
        key: read if columns is None else len(range(read)[columns]) if isinstance(columns, slice) else columns.shape[1]
        for key, columns in this.columns.items()
    }
    # A model that declares nothing may use any of several names for one point.
    key_of_decoder = "decoder_{}" if "encoder_token_ids" in tensors else "{}"
    counted = tuple(
        capture for capture in plan if capture.route == "channel" or capture.key == key_of_decoder.format(capture.point)
    )
    counted = tuple(capture for capture in counted if capture.series.side != "encoder")
    require_room(estimate(model, counted, batch, queries, read, int(tensors.get("past", 0)) + read), "This capture")


@inlined_only
def _with_results(model: Model, outputs: Any, this: Pass, found: Values, tensors: dict[str, Any]) -> Any:
    plan = this.plan
    fields: dict[str, Any] = {}
    tensors["values"] = {}
    for capture in plan:
        if capture.key in found:
            (fields if capture.series.in_output else tensors["values"])[capture.key] = stock_layout(
                capture, found[capture.key]
            )
    for capture in {capture.point: capture for capture in plan}.values():
        if capture.route == "late":
            _select_in_parts(outputs, capture, found)
        if not any(other.point == capture.point and other.key in found for other in plan) and not _holds(
            outputs, capture.point
        ):
            raise missing(model, capture.point)
    if torch.compiler.is_dynamo_compiling() and is_exporting():
        # A strict export can describe stock's output classes alone.
        if tensors["values"]:
            raise ValueError("A strict export has no place for what capture asks for. Export with strict=False.")
        return type(outputs)(**{**outputs, **fields})
    series = [capture.series for capture in plan if capture.key in found]
    series = [one.changed(follows_tokens=False) if one.key in this.unaligned else one for one in series]
    source = Source(tuple(series), tensors)
    if this.gradients is not None:
        source.gradients = this.gradients
    return with_trace(outputs, fields, source)


def stock_layout(capture: Capture, values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Transformers gives router logits as `[batch * tokens, experts]`."""
    if (
        capture.point != "router_logits"
        or capture.route == "stock"
        or capture.series.is_reduced
        or capture.series.side != "decoder"
    ):
        return values
    return tuple(value if value is None or value.ndim != 3 else value.flatten(0, 1) for value in values)


def _select_in_parts(outputs: Any, capture: Capture, done: Values) -> None:
    """Models with several towers return their values under other names, or nested."""
    for name, value in list(outputs.items()):
        if isinstance(value, Mapping):
            _select_in_parts(value, capture, {})
        elif name.endswith(capture.point) and name not in done and isinstance(value, tuple | list) and value:
            if capture.select.tokens != "all":
                raise ValueError(f"{name} follows tokens of its own, so this model takes only tokens='all'.")
            outputs[name] = select_late(capture, value, View(capture.series, capture.select, None, None))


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
