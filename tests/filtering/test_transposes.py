"""Both ways of transposing a block are right, whichever one this processor uses."""

import numba
import numpy as np
import pytest

from densefield.engine.kernels import transposes
from densefield.engine.kernels.embedding import BLOCK, BLOCK_LANES, STRIP
from densefield.engine.kernels.moves import at
from densefield.engine.kernels.transposes import deinterleave, interleave
from densefield.engine.kernels.vectors import lanes


@pytest.mark.parametrize(("wide", "channels"), [(True, 8), (True, 16), (False, 16)])
def test_a_block_goes_to_points_and_back(wide, channels, monkeypatch):
    monkeypatch.setattr(transposes, "has_wide_registers", lambda: wide)

    @numba.njit
    def there_and_back(rows, by_point, back, width):
        interleave(at(rows, 0), STRIP, at(by_point, 0), width, BLOCK_LANES)
        deinterleave(at(back, 0), STRIP, at(by_point, 0), width, BLOCK_LANES)

    rows = np.arange(channels * STRIP, dtype=np.float32).reshape(channels, STRIP)
    by_point, back = np.zeros((BLOCK, channels), np.float32), np.zeros_like(rows)
    there_and_back(rows, by_point, back, lanes(channels))
    np.testing.assert_array_equal(by_point, rows[:, :BLOCK].T)
    np.testing.assert_array_equal(back, np.where(np.arange(STRIP) < BLOCK, rows, 0))
