"""The Triton lattice against the torch one, as operators."""

import pytest
import torch
from twins import DEVICE, assert_equal_to_rounding, random

from densefield.filtering.backends import feature_operator, restore_feature_operator
from densefield.filtering.operator import Tables
from densefield.filtering.points import Points, plan_lattice


def build_twins(points, mask=None, dtype=torch.float32):
    """Both lattices, having checked that they are the same one: both number vertices in the order of their keys."""
    fast, twin = (feature_operator(points, mask, dtype, backend) for backend in ("triton", "torch"))
    assert torch.equal(fast.tables.vertices, twin.tables.vertices)
    assert torch.equal(fast.tables.neighbours, twin.tables.neighbours)
    torch.testing.assert_close(fast.tables.weights, twin.tables.weights, rtol=0, atol=1e-6)
    return fast, twin


def assert_same_product(lattices, *arguments):
    found, expected = (lattice.multiply(*arguments) for lattice in lattices)
    assert found.is_contiguous()
    assert_equal_to_rounding(found, expected)


@pytest.mark.parametrize(
    ("batch", "channels", "dimensions", "length", "spread"),
    [
        (1, 1, 1, 1, 1),
        (3, 2, 2, 301, 2),
        (2, 5, 7, 20, 0.3),
        (1, 21, 3, 70, 0.5),
        (1, 3, 8, 9, 0.2),
        (1, 1, 33, 3, 0.02),
    ],
)
def test_any_size_gives_the_twins_product(batch, channels, dimensions, length, spread):
    lattices = build_twins(Points(spread * random(batch, dimensions, length)))
    assert_same_product(lattices, random(batch, channels, length))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_points_between_simplices_choose_the_twins_corners(dtype):
    channels = random(2, 2, 3 * 5 * 6, dtype=dtype).round().clamp(min=0)
    fast, twin = build_twins(Points(channels, (3, 5, 6), (0.0, -2.0, 0.0), (1 / 3, 1 / 3, 0.7)), dtype=dtype)
    assert (twin.tables.weights == 0).any(), "a tie gives one corner no weight"
    assert torch.equal(fast.tables.weights, twin.tables.weights)


def test_a_distant_tile_has_its_positions_rounded_as_the_twin_does():
    build_twins(Points(random(1, 1, 35), (5, 7), (100_003.0, 7.5), (1 / 3, 0.1)))


@pytest.mark.parametrize(
    ("dimensions", "scale", "offset", "words"),
    [(3, 3e3, 0, 1), (3, 1e5, 9e8, 1), (3, 1e7, 0, 2), (3, 1e30, 0, 1), (12, 1e4, 0, 4)],
    ids=["int64", "wrapping", "two words", "closed gaps", "four words"],
)
def test_wide_keys_keep_clusters_apart_and_neighbours_together(dimensions, scale, offset, words):
    centres = (scale * random(2, dimensions, 3, dtype=torch.float64) + offset).repeat_interleave(4, dim=2)
    points = Points(centres + 0.4 * random(*centres.shape))
    assert len(plan_lattice(points)[1].item_step) == words
    lattices = build_twins(points, mask=random(2, 1, 12) > -1)
    assert lattices[0].tables.neighbours.any()
    assert_same_product(lattices, random(2, 2, 12))


@pytest.mark.parametrize("scale", [1, 1e7], ids=["one word", "two words"])
def test_an_empty_mask_gives_zeros(scale):
    lattice, _ = build_twins(Points(scale * random(2, 3, 9)), mask=random(2, 1, 9) > 99)
    assert not lattice.multiply(random(2, 2, 9)).any()


def test_vertices_with_one_sender_or_thousands_are_summed_alike():
    features = torch.cat([0.01 * random(1, 1, 5000) + 0.5, random(1, 1, 700), 9 * random(1, 1, 30)], dim=2)
    lattices = build_twins(Points(features), random(1, 1, 5730) > -1.5, torch.float64)
    lengths = lattices[0].tables.shares.diff()[1:]
    assert lengths.min() == 1
    assert lengths.max() > 4096
    assert_same_product(lattices, random(1, 2, 5730, dtype=torch.float64), random(1, 1, 5730))


@pytest.mark.parametrize("wide", range(3), ids=["values", "before", "after"])
def test_strided_and_float64_fields_suit_a_float32_lattice(wide):
    lattices = build_twins(Points(random(2, 40, 2).mT))
    fields = [random(2, 40, 3).mT, random(2, 1, 80)[..., ::2], random(1, 1, 40).expand(2, 1, 40)]
    fields[wide] = fields[wide].double()
    found, expected = (lattice.multiply(*fields, adjoint=True) for lattice in lattices)
    assert_equal_to_rounding(found, expected, slack=1e7 if wide else 1)  # the twin blurs in the values' dtype


def test_the_adjoint_is_the_transpose():
    lattice = feature_operator(Points(random(1, 3, 40)), None, torch.float64, "triton")
    values, cotangent = random(2, 1, 2, 40, dtype=torch.float64)
    forward = (lattice.multiply(values) * cotangent).sum().item()
    assert (values * lattice.multiply(cotangent, adjoint=True)).sum().item() == pytest.approx(forward, rel=1e-12)
    assert (values * lattice.multiply(cotangent)).sum().item() != pytest.approx(forward, rel=1e-4)


def test_a_lattice_repeats_to_the_bit_from_its_tables_alone():
    points, values = Points(random(2, 2, 200)), random(2, 2, 200)
    first, second = (feature_operator(points, None, torch.float32, "triton") for _ in range(2))
    assert all(table.untyped_storage().nbytes() == len(table) * 4 for table in first.tables)
    restored = restore_feature_operator(Tables(*map(torch.clone, second.tables)), 2, "triton")
    assert torch.equal(first.multiply(values), restored.multiply(values))


def test_the_feature_gradient_is_the_same_in_groups(monkeypatch):
    from densefield.filtering.triton.splat import elements_per_channel

    features, (values, cotangent) = 0.5 * random(2, 4, 15), random(2, 2, 5, 15)
    fast, twin = build_twins(Points(features))
    room_for_two = 3 * 5 * elements_per_channel(fast.tables)
    monkeypatch.setattr("densefield.filtering.triton.lattice._GRADIENT_ELEMENTS", room_for_two)
    assert_equal_to_rounding(*(each.source_gradient(features[:, 1:], values, cotangent) for each in (fast, twin)))


def test_more_corners_than_int32_can_index_are_refused():
    points = Points(torch.zeros(1, device=DEVICE).expand(4, 5, 2**27))
    with pytest.raises(ValueError, match="this one has 536,870,912: use a smaller batch"):
        feature_operator(points, None, torch.float32, "triton")
