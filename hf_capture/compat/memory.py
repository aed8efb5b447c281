"""How much memory is left, so that a request which cannot fit is an error and not a kill by the system."""

from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

# Asking the system takes longer than making anything this small.
NEGLIGIBLE_BYTES = 32 * 2**20

_MEMBERSHIP, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller: a group's limit, its use, and the line of memory.stat for cache that it can drop. Cgroups 2, then 1.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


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
    limits = (_free_in_cgroup(folder, *names) for folder, names in _cgroups())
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


def _cgroups() -> Iterator[tuple[Path, tuple[str, str, str]]]:
    """This process's groups and all above them: Slurm limits a job, and runs it in a group further down."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for controller in _CGROUP_FILES.keys() & controllers.split(","):
            for folder in (group, *group.parents):
                yield _CGROUP_ROOT / controller / folder, _CGROUP_FILES[controller]


def _free_in_cgroup(folder: Path, limit: str, used: str, droppable: str) -> int | None:
    try:
        statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        return int((folder / limit).read_text()) - int((folder / used).read_text()) + int(statistics[droppable])
    except (OSError, ValueError, KeyError):
        # There is no such group, or its limit is "max".
        return None
