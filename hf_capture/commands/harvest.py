"""`hf-capture harvest`."""

import dataclasses
from argparse import Namespace

import torch

from ..capture.keywords import STANDARD_POINTS
from ..harvesting.corpus import as_texts
from ..harvesting.harvest import harvest as run_harvest
from ..harvesting.planning import size_in_bytes
from ..harvesting.processes import Processes
from .common import load_model, selection_from
from .terminal import printable

_PASSED_ON = (
    "revision",
    "column",
    "format",
    "encoding",
    "max_length",
    "too_long",
    "max_new_tokens",
    "shard_size",
    "batch_tokens",
)


def harvest(args: Namespace) -> int:
    if not args.capture and all(getattr(args, point) is None for point in STANDARD_POINTS):
        raise ValueError("Nothing is selected. Say what to keep, such as --hidden-states 3.")
    stored = args.store_dtype and getattr(torch, args.store_dtype)
    selection = {name: dataclasses.replace(select, dtype=stored) for name, select in selection_from(args).items()}
    # Both raise for a bad argument, which should not have to wait for the model.
    as_texts(args.input, args.column, args.format, args.encoding)
    size_in_bytes(args.shard_size)

    processes = Processes(on_cpu=args.device == "cpu")
    is_own = processes.device is not None and args.device in (None, processes.device.type)
    model = load_model(args.model, args.dtype, str(processes.device) if is_own else args.device, args.revision)
    options = {name: getattr(args, name) for name in _PASSED_ON}
    result = run_harvest(model, args.input, args.out, **options, capture=selection, disable_compile=args.no_compile)
    if processes.is_main:
        print(printable(repr(result)))
    return 0
