import pytest

from tests.helpers.reference import Pair


@pytest.fixture(scope="session")
def llama():
    """Shared, so that its steps are compiled once. A test that changes a model makes its own."""
    return Pair.tiny("llama")


@pytest.fixture(scope="session")
def gpt2():
    return Pair.tiny("gpt2")
