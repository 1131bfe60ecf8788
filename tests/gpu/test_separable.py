"""The Triton grid filter against the torch one."""

import math

import pytest
import torch
from twins import DEVICE, TWINS, assert_equal_to_rounding, random

from densefield.filtering.backends import grid_operator


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("shape", "steps"), [((300,), (0.5,)), ((9, 31), (0.01, 9.0)), ((3, 1, 8), (1.0, 1.0, 0.7))])
def test_any_shape_gives_the_twins_product(shape, steps, dtype):
    values = random(2, math.prod(shape), 5, dtype=dtype).mT
    before, after = random(2, 2, 1, math.prod(shape))
    found, expected = (grid_operator(shape, steps, name, DEVICE).multiply(values, before, after) for name in TWINS)
    assert found.is_contiguous()
    assert_equal_to_rounding(found, expected)


def test_the_gradient_in_the_steps_is_the_twins():
    steps, fields = torch.tensor([0.8, 1.3], dtype=torch.float64), random(2, 1, 2, 42, dtype=torch.float64)
    grids = [grid_operator((6, 7), tuple(steps.tolist()), name, DEVICE) for name in TWINS]
    assert_equal_to_rounding(*(grid.source_gradient(steps, *fields) for grid in grids))


def test_more_voxels_than_int32_can_index_are_refused():
    with pytest.raises(ValueError, match="this one has 8,589,934,592: work in tiles"):
        grid_operator((2048,) * 3, (1.0,) * 3, "triton", DEVICE)
