"""Running a test's function in a process of its own, for faults that could abort it and for a cold start."""

import os
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]


def run(*command, cwd=REPOSITORY, check=True, **environment):
    environment = {**os.environ, **{name: str(value) for name, value in environment.items()}}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert not check or done.returncode == 0, f"exit status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def run_in_new_process(function, **environment):
    code = f"import {function.__module__} as module; module.{function.__name__}()"
    return run(sys.executable, "-c", code, **environment)
