from functools import cache

import pytest

from tests.helpers.points import HookedPair


@pytest.fixture(scope="session")
def hooked():
    """Each family's pair, made once."""
    return cache(HookedPair.of)
