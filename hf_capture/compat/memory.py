"""How much memory is left, so that a request which cannot fit is an error and not a kill by the system."""

from pathlib import Path

import psutil
import torch

# Asking the system takes longer than making anything this small.
NEGLIGIBLE_BYTES = 32 * 2**20

# A container's limit, its use, and the line of memory.stat for cache that it can drop: cgroups 2, then 1.
_CGROUPS = (
    ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def require_memory(needed: int, device: torch.device, what: str, remedy: str) -> None:
    if needed > NEGLIGIBLE_BYTES and (free := free_bytes(device)) is not None and needed > free:
        raise MemoryError(
            f"{what} needs {size_in_words(needed)} on {device}, and {size_in_words(free)} is free. {remedy}"
        )


def free_bytes(device: torch.device) -> int | None:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type != "cpu":
        return None
    limits = (_free_in_cgroup(Path(folder), *names) for folder, *names in _CGROUPS)
    return min([psutil.virtual_memory().available, *(free for free in limits if free is not None)])


def size_in_words(size: float) -> str:
    """
    >>> size_in_words(3 * 2**29)
    '1.5 GiB'
    """
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.0f} {unit}"
        size /= 1024
    return f"{size:,.1f} GiB"


def _free_in_cgroup(folder: Path, limit: str, used: str, droppable: str) -> int | None:
    try:
        statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        return int((folder / limit).read_text()) - int((folder / used).read_text()) + int(statistics[droppable])
    except (OSError, ValueError, KeyError):
        # There is no such group, or its limit is "max".
        return None
