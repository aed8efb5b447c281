"""A CPU stand-in for a CUDA graph: it replays recorded operators on the recorded memory, and runs no model code.

It sees operators alone, so it goes with the backends `eager` and `aot_eager`.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

HOST_READS = (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)


class TapeRecorder:
    def __init__(self):
        self.recordings = self.replays = 0
        # Tests set this to spoil what a replay has written.
        self.after_replay = lambda written: None

    def capture(self, run):
        with _Tape() as tape:
            run()
        # A real capture runs nothing.
        for tensor, before in reversed(tape.overwritten):
            tensor.data.copy_(before)
        self.recordings += 1

        def replay():
            self.replays += 1
            self.after_replay(tape.replay())

        return replay


class _Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.allocated, self.overwritten = [], [], []

    @classmethod
    def ignore_compile_internals(cls):
        """Otherwise Dynamo would step aside, and the tape would hold the uncompiled function."""
        return True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator in HOST_READS:
            raise RuntimeError(f"{operator} reads the device from the host, which a capture does not permit")
        for index, parameter in enumerate(operator._schema.arguments):
            if parameter.alias_info is not None and parameter.alias_info.is_write:
                written = args[index] if index < len(args) else kwargs[parameter.name]
                self.overwritten += [(tensor, tensor.clone()) for tensor in _tensors(written)]
        result = operator(*args, **(kwargs or {}))
        given = {tensor.untyped_storage().data_ptr() for tensor in _tensors((args, kwargs))}
        is_new = [tensor.untyped_storage().data_ptr() not in given for tensor in _tensors(result)]
        if any(is_new) or operator._schema.is_mutable:
            self.calls.append((operator, args, kwargs or {}, _tensors(result), is_new))
            self.allocated += [tensor for tensor, new in zip(_tensors(result), is_new, strict=True) if new]
        return result

    def replay(self):
        for tensor in self.allocated:
            tensor.fill_(float("nan") if tensor.is_floating_point() else 1)
        with torch.autocast("cpu", enabled=False):
            for operator, args, kwargs, recorded, is_new in self.calls:
                for target, value, new in zip(recorded, _tensors(operator(*args, **kwargs)), is_new, strict=True):
                    if new:
                        target.copy_(value)
        return self.calls[-1][3] if self.calls else []


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
