"""The processes that share one harvest, as Accelerate sees them."""

import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch

T = TypeVar("T")

# The variables by which torchrun and MPI say how many processes there are.
_WORLD_SIZES = ("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
# One process may finish its shards long before another.
_LONGEST_WAIT = timedelta(days=7)


class Processes:
    def __init__(self, *, on_cpu: bool = False) -> None:
        self.count, self.rank = 1, 0
        self.device: torch.device | None = None
        is_joined = torch.distributed.is_available() and torch.distributed.is_initialized()
        # Accelerate's state is set once for a process, so a lone one leaves it to its owner.
        if is_joined or any(os.environ.get(name, "1") != "1" for name in _WORLD_SIZES):
            from accelerate import PartialState

            state = PartialState(cpu=on_cpu or not torch.accelerator.is_available(), timeout=_LONGEST_WAIT)
            self.count, self.rank, self.device = state.num_processes, state.process_index, state.device

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def share(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.rank :: self.count]

    def together(self, work: Callable[[], T]) -> list[T]:
        """Each process's result, once all have one. If one fails, all do, so that none waits for it."""
        if self.count == 1:
            return [work()]
        from accelerate.utils import gather_object

        result: Any = None
        failure = None
        try:
            result = work()
        except Exception as error:
            failure = error
        gathered = gather_object([(result, None if failure is None else str(failure) or repr(failure))])
        if failure is not None:
            raise failure
        for rank, (_, message) in enumerate(gathered):
            if message is not None:
                raise RuntimeError(f"Process {rank} of the harvest stopped: {message}")
        return [result for result, _ in gathered]

    def on_main(self, work: Callable[[], T]) -> T:
        return self.together(work if self.is_main else lambda: None)[0]  # type: ignore[return-value]
