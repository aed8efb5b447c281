"""`graphed`: static copies of a function's arguments, and a CUDA graph over them."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import nn

from ..compat.compiler import write_count
from . import recording
from .nested import Structure, flatten, is_constant, reachable, unflatten
from .recording import Recorder, Recording, Tensors, overwrite, record_checked
from .watching import Journal

P = ParamSpec("P")
R = TypeVar("R")

MAX_RECORDINGS = 8


def graphed(fn: Callable[P, R], *, state: Any = None) -> Callable[P, R]:
    """Replay `fn` as a CUDA graph, for inference. On other devices, call it on the same static copies.

    Every tensor in the arguments is refreshed on each call, and the caller owns the outputs. A new structure, shape,
    dtype or non-tensor value gets a recording of its own, and the latest 8 are kept.

    Args:
        fn: Takes and returns tensors and constants, nested in dicts, lists, tuples, dataclasses or `ModelOutput`s.
        state: Tensors that `fn` updates in place, or any object that holds them. They are used where they are.

    >>> total = torch.zeros(2)
    >>> add = graphed(lambda batch: total.add_(batch["x"]) * 10, state=total)
    >>> add({"x": torch.tensor([1.0, 2.0])})
    tensor([10., 20.])
    >>> add({"x": torch.tensor([3.0, 4.0])})
    tensor([40., 60.])
    """
    if not callable(fn):
        raise TypeError(f"graphed() takes a function or a module, not a {type(fn).__name__}.")
    return Graphed(fn, state=state, journal=Journal())


class _Entry:
    """One shape of call: its static inputs, and its recording once it has one."""

    def __init__(self, fn: Callable[..., Any], structure: Structure, inputs: Tensors, state: "_State") -> None:
        self.inputs = [torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device) for tensor in inputs]
        self.recording: Recording | None = None
        self.output_structure: Structure = None
        self.repeating: Callable[[], AbstractContextManager[Any]] = nullcontext
        self._fn, self._structure = fn, structure
        # A returned cache object stays itself, but a returned state tensor is copied like any other output.
        self._held = state.ids - set(map(id, state.tensors))

    def run(self) -> Tensors:
        args, kwargs = unflatten(self._structure, self.inputs)
        writes = list(map(write_count, self.inputs))
        result = self._fn(*args, **kwargs)
        if writes != list(map(write_count, self.inputs)):
            raise ValueError(
                "The graphed function changed an argument in place, but it only gets a copy. "
                "Name that tensor in `graphed(fn, state=...)`."
            )
        outputs, self.output_structure = flatten(result, held=self._held, path="the result")
        return outputs


class _State:
    """What a recording depends on besides its arguments, as it is at one moment."""

    def __init__(self, state: Any) -> None:
        contents = list(reachable(state))
        self.tensors = [item for item in contents if isinstance(item, torch.Tensor)]
        self.devices = {tensor.device for tensor in self.tensors}
        self.ids = {id(item) for item in contents if not is_constant(item) and not isinstance(item, tuple)}
        self.key = (addresses(self.tensors), tuple(repr(item) for item in contents if is_constant(item)))

    def updatable(self) -> Tensors:
        """Weights are left out: saving them around a recording would double a model's memory."""
        return [tensor for tensor in self.tensors if not isinstance(tensor, nn.Parameter)]


class Graphed(Generic[P, R]):
    def __init__(
        self,
        fn: Callable[P, R],
        *,
        state: Any,
        journal: Journal,
        record: bool = True,
        strict: bool = False,
        state_is_fixed: bool = False,
    ) -> None:
        """With `state_is_fixed`, the state's tensors are never replaced, so a call need not look through it."""
        owner = getattr(fn, "__self__", fn)
        self._fn = fn
        self._state = (state, owner if isinstance(owner, nn.Module) else None)
        self._fixed_state = _State(self._state) if state_is_fixed else None
        self._journal, self._record, self._strict = journal, record, strict
        self._failure: str | None = None
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._lock = threading.RLock()

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._call(args, kwargs, may_replay=True)

    def unrecorded(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """Really call the function, on the same static copies."""
        return self._call(args, kwargs, may_replay=False)

    def drop_recordings(self) -> None:
        with self._lock:
            for entry in self._entries.values():
                entry.recording, entry.repeating = None, nullcontext

    def repeat_latest_within(self, context: Callable[[], AbstractContextManager[Any]]) -> None:
        """Where there is no recording to replay, calls of the latest one's shape run within this."""
        with self._lock:
            next(reversed(self._entries.values())).repeating = context

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], *, may_replay: bool) -> Any:
        # Static copies made under inference mode could not be refreshed outside it.
        with self._lock, torch.inference_mode(False), torch.no_grad():
            state = self._fixed_state or _State(self._state)
            inputs, structure = flatten((args, kwargs), held=state.ids, path="(args, kwargs)")
            entry = self._entry_for(structure, inputs, state)
            overwrite(entry.inputs, inputs)
            if may_replay and entry.recording is not None:
                entry.recording.replay()
                outputs = entry.recording.outputs
            elif may_replay and (recorder := self._recorder(inputs, state)) is not None:
                outputs = self._run_and_record(entry, recorder, state)
            else:
                with entry.repeating() if may_replay else nullcontext():
                    outputs = entry.run()
            return unflatten(entry.output_structure, [output.clone() for output in outputs])

    def _entry_for(self, structure: Structure, inputs: Tensors, state: _State) -> _Entry:
        shapes = tuple((tensor.shape, tensor.dtype, tensor.device) for tensor in inputs)
        key = (structure, shapes, None if self._fixed_state else state.key, _precision_settings())
        if key not in self._entries:
            self._entries[key] = _Entry(self._fn, structure, inputs, state)
            if len(self._entries) > MAX_RECORDINGS:
                self._entries.popitem(last=False)
        self._entries.move_to_end(key)
        return self._entries[key]

    def _recorder(self, inputs: Tensors, state: _State) -> Recorder | None:
        if not self._record:
            return None
        devices = {tensor.device for tensor in inputs} | state.devices
        recorder = next(filter(None, map(recording.recorder_for, devices)), None)
        if recorder is not None and len(devices) > 1:
            names = " and ".join(sorted(map(str, devices)))
            self._failure = f"the tensors are on {names}, and a replay reads one device. Move them to the GPU."
        if self._failure is not None:
            self._journal.fall_back("running without CUDA graphs", self._failure, strict=self._strict)
            return None
        return recorder

    def _run_and_record(self, entry: _Entry, recorder: Recorder, state: _State) -> Tensors:
        updatable = state.updatable()
        before = [tensor.clone() for tensor in updatable]
        expected = [output.clone() for output in recorder.warm_up(entry.run)]
        structure = entry.output_structure
        try:
            if _State(self._state).key != state.key:
                raise RuntimeError("the function replaced a tensor or a number in `state`, which a replay cannot do")
            entry.recording = record_checked(recorder, entry.run, expected, updatable, before)
        except Exception as error:
            self._failure = f"a recording failed: {str(error).strip().partition(chr(10))[0]}"
            entry.output_structure = structure
            self._journal.fall_back("running without CUDA graphs", self._failure, strict=self._strict)
        return expected


def addresses(tensors: Iterable[torch.Tensor]) -> tuple[Hashable, ...]:
    return tuple((tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors)


def _precision_settings() -> Hashable:
    return tuple(torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda"))
