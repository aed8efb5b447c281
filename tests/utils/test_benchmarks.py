import importlib
import pkgutil

import pytest

from utils import benchmarks

SCRIPTS = [one.name for one in pkgutil.iter_modules(benchmarks.__path__)]


@pytest.mark.parametrize("name", SCRIPTS)
def test_each_benchmark_can_be_imported(name):
    assert importlib.import_module(f"utils.benchmarks.{name}").__doc__
