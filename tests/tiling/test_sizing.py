"""Tiles that are chosen for huge images, on machines large and small."""

from types import SimpleNamespace

import pytest
from untrained import untrained

import densefield
from densefield.model.tile_plan import TilePlan
from densefield.prediction.memory import ModelCosts
from densefield.tiling import sizing
from densefield.tiling.limits import tile_count

MODELS = {
    "small patch": ((32, 32, 32), (2000, 2000, 2000), None),
    "large patch": ((128, 128, 128), (4000, 2000, 2000), None),
    "thin volume": ((64, 64, 64), (20, 30_000, 30_000), None),
    "finer scan": ((64, 64, 64), (2000, 2000, 2000), (0.5, 0.5, 0.5)),
    "stack": ((512, 512), (3000, 4000, 4000), None),
    "picture": ((256, 256), (100_000, 100_000), None),
}


@pytest.mark.parametrize("name", MODELS)
def test_tiles_fit_the_memory_and_are_mostly_not_halo(tmp_path, monkeypatch, name):
    patch, shape, spacing = MODELS[name]
    model = densefield.load(untrained(tmp_path / "run", patch, spacing=spacing and (1.0,) * 3))
    for crfs in ([model.crf], []):
        costs = ModelCosts(model.description, TilePlan.of(model.description, shape, spacing, crfs), False)
        for cores, memory in ((2, 8e9), (64, 8e9), (2, 500e9), (64, 500e9)):
            monkeypatch.setattr(sizing, "memory_limit", lambda memory=memory: memory)
            runner = SimpleNamespace(tile=None, tiles_at_once=cores, memory=memory / 2)
            for sides, footprint in (
                (costs.network_sides(is_given=False), costs.network),
                (costs.result_sides(shape, is_given=False), costs.result),
            ):
                tile = sizing.choose_tile(sides, footprint, runner)
                assert footprint(tile).memory <= memory / 2
                assert footprint(tile).overhead < 2.2
                assert tile_count(sides.shape, tile) <= 100_000
