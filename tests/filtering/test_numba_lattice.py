"""All ways of numbering vertices build the torch twin's lattice."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from densefield.engine.kernels import bitmap
from densefield.filtering.cpu import NumbaLattice
from densefield.filtering.lattice import TorchLattice
from densefield.filtering.points import Points


@pytest.mark.parametrize("method", ["bitmap", "bitmap of pages", "hashing"])
@given(
    batch=st.integers(1, 3),
    shape=st.lists(st.integers(1, 17), min_size=1, max_size=3),
    references=st.integers(1, 2),
    origin=st.sampled_from([0.0, -5.0, 4000.0]),
    share=st.sampled_from([None, 0.0, 0.05, 0.7]),
)
@example(batch=2, shape=[9, 70, 71], references=2, origin=0.0, share=0.7)  # many chunks, parts and blur jobs
@example(batch=3, shape=[64], references=1, origin=0.0, share=None)  # no padding
def test_the_lattice_and_its_adjoint_are_the_twins(method, batch, shape, references, origin, share):
    generator = torch.Generator().manual_seed(0)
    channels, values = (torch.randn(batch, count, *shape, generator=generator).flatten(2) for count in (references, 2))
    channels[..., ::3].round_()
    mask = None if share is None else torch.rand(batch, 1, values.shape[2], generator=generator) < share
    points = Points(channels, tuple(shape), (origin,) * len(shape), (0.5, 1 / 3, 0.9)[: len(shape)])
    twin = TorchLattice.build(points, mask, torch.float32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bitmap, "fits", lambda layout, points: method != "hashing")
        patch.setattr(bitmap, "_affordable_bits", lambda points: 0 if method == "bitmap of pages" else 2**31)
        fast = NumbaLattice.build(points, mask, torch.float32)
    assert len(fast.tables.neighbours) == len(twin.tables.neighbours)
    for adjoint in (False, True):
        found, expected = (lattice.multiply(values, adjoint=adjoint) for lattice in (fast, twin))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5 * expected.abs().max().item())


def test_a_flat_background_keeps_its_mean_beside_a_textured_object():
    image = torch.zeros(1, 1, 100, 160, 160)
    image[..., :30, :30] = 20_000 * torch.rand(100, 30, 30, generator=torch.Generator().manual_seed(0))
    image[..., :30, :30] *= torch.randint(2, (100, 30, 30), generator=torch.Generator().manual_seed(1)) * 8 - 4
    lattice = NumbaLattice.build(Points(image.flatten(2), (100, 160, 160), (0, 0, 0), (1e-4,) * 3), None, torch.float32)
    mean = lattice.multiply(torch.full_like(image, 0.3).flatten(2)) / lattice.row_sums(None, image.flatten(2))
    assert (mean - 0.3).abs().max() < 1e-3


def test_many_threads_do_not_each_get_a_copy_of_the_lattice(thread_count):
    thread_count(16)
    features = 12 * torch.randn(1, 3, 2**18, generator=torch.Generator().manual_seed(0))
    lattice = NumbaLattice.build(Points(features), None, torch.float32)
    assert lattice.on_arrays.tables.parts[-1, 2] < 6 * lattice.on_arrays.vertex_count
