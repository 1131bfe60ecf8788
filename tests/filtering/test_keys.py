"""Keys name each vertex and each neighbour once, whatever the features' range."""

import numpy as np
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from densefield.engine.keys import plan_keys
from densefield.filtering.lattice import embed
from densefield.filtering.points import Points, plan_lattice


def corners_and_neighbours(features, lift):
    """Rows of (item, cell less its last coordinate), which is a vertex's name with no key involved."""
    batch, dimensions, points = features.shape
    lifted = np.floor(features.mT.reshape(-1, dimensions).numpy() @ lift.T * 2**30 + 0.5) / 2**30
    cell, steps = np.floor(lifted).astype(np.int64), -np.eye(dimensions + 1, dtype=np.int64)
    order = np.argsort(cell - lifted, axis=1, kind="stable")[:, ::-1]
    corners = cell + np.concatenate([0 * cell[None], steps[order.T[:-1]].cumsum(0)])
    moves = np.concatenate([0 * steps[:1], steps, -steps])
    cells = corners[None] + moves[:, None, None]
    items = np.broadcast_to(np.arange(batch).repeat(points)[:, None], (*cells.shape[:3], 1))
    return np.concatenate([items, cells - cells[..., -1:]], axis=-1)


@given(
    spreads=st.lists(st.sampled_from([0.0, 0.4, 1.0, 3.0, 1e5]), min_size=1, max_size=7),
    offset=st.sampled_from([0.0, -17.3, 3e6]),
    batch=st.integers(1, 3),
    x_first=st.booleans(),
)
@example(spreads=[1.0, 1e5, 1e5, 2.0, 1e5, 1e5, 1.0], offset=-17.3, batch=2, x_first=True)  # keys of two words
@example(spreads=[3.0, 2.0, 2.0, 1.0], offset=-17.3, batch=2, x_first=True)
@example(spreads=[3.0, 2.0, 2.0], offset=0.0, batch=2, x_first=False)  # a full box, whose neighbours could wrap round
def test_no_vertex_or_neighbour_shares_a_vertexs_key(spreads, offset, batch, x_first):
    generator = torch.Generator().manual_seed(0)
    features = torch.rand(batch, len(spreads), 400, generator=generator, dtype=torch.float64)
    features[..., :200].round_()  # the box's own corners
    features = features * torch.tensor(spreads).unsqueeze(1) + offset
    layout = plan_keys(Points(features).bounds(), batch, x_first=x_first and len(spreads) > 1)
    moves = np.concatenate([0 * layout.axis_steps[:1], layout.axis_steps, -layout.axis_steps])
    keys = embed(features, layout)[0].numpy()[None] + moves[:, None, None]
    names = corners_and_neighbours(features, layout.lift)

    def as_rows(array):
        return [row.tobytes() for row in array.reshape(-1, array.shape[-1])]

    name_of, key_of = (dict(zip(as_rows(a[0]), as_rows(b[0]), strict=True)) for a, b in ((keys, names), (names, keys)))
    for key, name in set(zip(as_rows(keys), as_rows(names), strict=True)):
        assert (name_of.get(key, name), key_of.get(name, key)) == (name, key)
    if layout.size is not None:
        assert keys.min() >= 0
        assert keys.max() < layout.size
        items = (keys[0, ..., 0] - layout.first_key) // layout.item_step
        assert (items == names[0, ..., 0]).all()
        assert keys[0].min() > 0, "the bitmap keeps key 0 for masked points"


def test_keys_fit_an_images_box_tightly():
    points = Points(torch.linspace(0, 30, 60**3).view(1, 1, -1), (60, 60, 60), (0, 0, 0), (0.5, 0.5, 0.5))
    assert plan_lattice(points)[1].size < 2 * 30**4
