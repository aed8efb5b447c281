"""`open_harvest`: a finished harvest as a torch dataset."""

import operator
import os
from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from ..compat.memory import size_in_words
from ..trace.trace import Trace
from .layout import Kept
from .manifest import Manifest
from .shards import ShardReader, shard_path

# A harvest up to this size is read through when it is opened, which takes about a second.
SMALL_BYTES = 2**28
MOST_OPEN_SHARDS = 512


def open_harvest(folder: str | os.PathLike[str], *, verify: bool | None = None) -> "Harvest":
    """Open what `harvest` wrote. An unfinished or damaged harvest raises a `ValueError`.

    Args:
        verify: Whether to check every value now, which by default is done up to 256 MiB. Missing or cut shards are
            always noticed now, and a value is always checked when it is read.
    """
    path = Path(folder).absolute()
    manifest = Manifest.read(path)
    shards = range(manifest.shard_count)
    if not manifest.finished:
        raise ValueError(
            f"The harvest at {folder} is unfinished: {sum(shard_path(path, one).exists() for one in shards)} of "
            f"{len(shards)} shards are written. Run the same harvest again to finish it."
        )
    for shard in shards:
        ShardReader(path, manifest, shard)
    opened = Harvest(path, manifest)
    if verify or (verify is None and opened.nbytes <= SMALL_BYTES):
        for shard in shards:
            ShardReader(path, manifest, shard).verify()
    return opened


class Harvest(Dataset[Trace]):
    """Item `i` is the trace of input `i`, with no batch axis and no padding. `open_harvest` makes one.

    Attributes:
        empty, too_long: The indices of those texts.
        manifest: The contents of `manifest.json`.
        nbytes: The size of the shards.
    """

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self._manifest, self.manifest = folder, manifest, manifest.as_json()
        self.empty: list[int] = manifest.input["empty_indices"]
        self.too_long: list[int] = manifest.input["too_long_indices"]
        self.nbytes = sum(shard_path(folder, shard).stat().st_size for shard in range(manifest.shard_count))
        self._open: Callable[[int], ShardReader] = lru_cache(MOST_OPEN_SHARDS)(partial(ShardReader, folder, manifest))

    def __len__(self) -> int:
        return self._manifest.input["texts"]

    def __getitem__(self, index: int) -> Trace:
        index = operator.index(index)
        if not -len(self) <= index < len(self):
            raise IndexError(f"There is no input {index}. This harvest has 0 to {len(self) - 1}.")
        return self._shard_of(index % len(self)).row(index % len(self))

    def __iter__(self) -> Iterator[Trace]:
        return map(self.__getitem__, range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        """A loader's workers map the shards for themselves."""
        return Harvest, (self.folder, self._manifest)

    def token_batches(
        self,
        batch_size: int,
        name: str | None = None,
        *,
        seed: int | None = 0,
        with_origins: bool = False,
        buffer_bytes: int = 2**28,
    ) -> Iterator[Any]:
        """Every token's activation once, shuffled, as `[batch_size, ...]`. The last batch may be smaller.

        Texts are read in a random order into a buffer, and each full buffer is shuffled.

        Args:
            name: Such as "hidden_states/3" or "captured/model.layers.3.mlp", if the harvest holds several.
            seed: Pass another for each epoch, or `None` for the input's order.
            with_origins: Yield `(activations, index of each one's text, its position in that text)`.
        """
        if not isinstance(batch_size, int) or batch_size < 1:
            raise ValueError(f"batch_size takes a number from 1 up, not {batch_size!r}.")
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        batches = self._batches(self._per_token(name), batch_size, generator, buffer_bytes)
        return batches if with_origins else (batch[0] for batch in batches)

    def __repr__(self) -> str:
        given, labels = self._manifest.input, [kept.label for kept in self._manifest.selection]
        shown = labels if len(labels) < 7 else [*labels[:3], "...", *labels[-2:]]
        return (
            f"Harvest({len(self):,} texts, {given['tokens']:,} input tokens, {size_in_words(self.nbytes)}; "
            f"{len(self.empty):,} empty, {len(self.too_long):,} too long)\n"
            f"  model: {self._manifest.model['name'] or self._manifest.model['class']}\n  holds: {', '.join(shown)}"
        )

    def _shard_of(self, index: int) -> ShardReader:
        return self._open(bisect_right(self._manifest.shard_starts, index) - 1)

    def _per_token(self, name: str | None) -> Kept:
        """Attention has as many keys as its text has tokens, so texts do not stack unless `reduce` has dropped them."""
        choices = {kept.label: kept for kept in self._manifest.selection if kept.key_side is None}
        if name in choices or (name is None and len(choices) == 1):
            return choices[name or next(iter(choices))]
        if not choices:
            raise ValueError("This harvest holds only attention weights, which do not stack. Read it by index.")
        raise ValueError(f"token_batches needs one of the names {', '.join(map(repr, choices))}, not {name!r}.")

    def _batches(
        self, kept: Kept, batch_size: int, generator: torch.Generator | None, buffer_bytes: int
    ) -> Iterator[tuple[Tensor, ...]]:
        def order(count: int) -> Tensor:
            return torch.arange(count) if generator is None else torch.randperm(count, generator=generator)

        parts: list[tuple[Tensor, ...]] = []
        held = 0
        for done, index in enumerate(map(int, order(len(self)).numpy()), 1):
            values, positions = self._shard_of(index).read(kept.label, index, kept.token_axis)
            parts.append((values.movedim(kept.token_axis - 1, 0), torch.full_like(positions, index), positions))
            # A part's own objects count too, where its values are few.
            held += values.nbytes + 2 * positions.nbytes + 1024
            if held >= buffer_bytes or done == len(self):
                columns = [torch.cat(column) for column in zip(*parts, strict=True)]
                parts, held = [], 0
                for chosen in order(len(columns[0])).split(batch_size):
                    batch = tuple(column[chosen] for column in columns)
                    if len(chosen) == batch_size or (done == len(self) and len(chosen)):
                        yield batch
                    else:
                        parts = [batch]
