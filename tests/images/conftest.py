import tracemalloc
from contextlib import contextmanager

import pytest


@pytest.fixture
def allocating_under():
    """Gives a block in which Python and NumPy must never hold that many new bytes."""

    @contextmanager
    def traced(limit):
        tracemalloc.start()
        try:
            yield
            assert tracemalloc.get_traced_memory()[1] < limit
        finally:
            tracemalloc.stop()

    return traced
