"""What a shared cluster brings: limits on memory, other people's time-outs, dead hosts and several revisions."""

import pytest
import torch

from hf_capture.compat import memory


@pytest.mark.parametrize("limited", ["", "slurm/job_7", "slurm/job_7/step_0/task_0"])
@pytest.mark.parametrize(
    ("line", "mount", "names", "unlimited"),
    [
        ("0::", "", ("memory.max", "memory.current", "inactive_file"), "max"),
        ("4:memory:", "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"), 2**63),
    ],
)
def test_the_memory_check_follows_nested_cgroups(line, mount, names, unlimited, limited, tmp_path, monkeypatch):
    for group in ("", "slurm", "slurm/job_7", "slurm/job_7/step_0/task_0", "slurm/job_8"):
        folder = tmp_path / mount / group
        folder.mkdir(parents=True, exist_ok=True)
        (folder / names[0]).write_text(f"{ {limited: 1000, 'slurm/job_8': 700}.get(group, unlimited) }\n")
        (folder / names[1]).write_text("600\n")
        (folder / "memory.stat").write_text(f"anon 5\n{names[2]} 50\n")
    (tmp_path / "own").write_text(f"3:cpu,cpuacct:/slurm/job_8\n{line}/slurm/job_7/step_0/task_0\n")
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "own")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    assert memory.free_bytes(torch.device("cpu")) == 450
