"""Claiming a folder for one job, and finding out what is left to do in it."""

import errno
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path

from filelock import FileLock, Timeout

from .corpus import Corpus
from .identity import difference
from .manifest import NAME, Manifest
from .passes import Passes, is_like
from .processes import ALARMS
from .shards import PATTERN, DamagedShard, ShardReader

LOCK = ".harvest.lock"


def claim(folder: Path, stack: ExitStack) -> None:
    """The system drops the lock when its process ends. A network file system may keep that of a dead host."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file. Give a folder for the harvest.")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        stack.enter_context(FileLock(folder / LOCK, timeout=0))
    except Timeout:
        raise RuntimeError(
            f"Another harvest is writing to {folder}. Wait for it, or give another folder. If none is, because its "
            f"machine has gone down, delete {folder / LOCK} and run this again."
        ) from None


def begin(folder: Path, asked: Manifest, tolerance: float) -> None:
    """Write the manifest, unless the folder has one for the same job."""
    if (folder / NAME).exists():
        require_same_job(folder, asked, tolerance)
    elif any(folder.glob(PATTERN)):
        raise FileExistsError(f"{folder} holds shards but no {NAME}. Restore it, or give another folder.")
    else:
        asked.write(folder)
    for leftover in (*folder.glob(f".{'[0-9a-f]' * 16}.partial"), *folder.glob(ALARMS)):
        leftover.unlink(missing_ok=True)


def require_same_job(folder: Path, asked: Manifest, tolerance: float) -> Manifest:
    earlier = Manifest.read(folder)
    if (differing := difference(earlier, asked, tolerance)) is not None:
        raise ValueError(f"{folder} holds a harvest of {differing}. Give another folder, or delete this one.")
    return earlier


def require_same_rows(folder: Path, earlier: Manifest, corpus: Corpus, passes: Passes) -> None:
    """Format version 1 has no record of a trial text, so a few of its own rows are made again and compared."""
    whole = (one for one in range(earlier.shard_count) if is_whole(folder, earlier, one))
    stored = (
        (row, ShardReader(folder, earlier, shard).row(row))
        for shard in whole
        for row in earlier.rows_of(shard)
        if corpus.length(row)
    )
    differs = False
    # One row may differ by a near tie, as between two experts.
    for row, made in islice((pair for pair in stored if any(one.tensor.numel() for one in pair[1].entries)), 3):
        answer = made.tensors["token_ids"].tolist()[1 if passes.has_encoder else corpus.length(row) :]
        [again] = passes.rows({row: corpus.tokens(row)}, forced=[*answer, 0])
        if not (differs := not is_like(again, made, passes.tolerance)):
            break
    if differs:
        raise ValueError(
            f"{folder} holds a harvest of another model, or another reduce: its rows are not what this job gives. "
            "Give another folder, or delete this one."
        )


def is_whole(folder: Path, manifest: Manifest, shard: int) -> bool:
    try:
        ShardReader(folder, manifest, shard).verify()
    except DamagedShard:
        return False
    return True


@contextmanager
def explaining_a_full_disk(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        remedy = "Finished shards are kept. Make room, and run the same harvest again."
        raise OSError(error.errno, f"There is no room in {folder} ({error.strerror}). {remedy}") from error
