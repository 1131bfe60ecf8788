"""Training from preprocessed cases on disk."""

import shutil
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from run_folders import contents
from small_scans import BRIEFLY, pictures, save, scan
from spies import spying

import densefield
from densefield.checking import fingerprint
from densefield.checking.findings import examine
from densefield.datasets.layouts import open_dataset
from densefield.training import cache, fit, loop, objective, records
from densefield.training.cache import Cache, StoredVolumes, read_volume, write_volume
from densefield.training.patches import IGNORED, PatchSampler, Volume
from densefield.training.volumes import Preparation


@pytest.fixture(autouse=True)
def _no_curves(monkeypatch):
    monkeypatch.setattr(records, "plot_curves", lambda *_: None)


@pytest.fixture
def data(tmp_path):
    return pictures(tmp_path / "data")


def prepared_by(data, run, **options):
    """Trains for a step, and names the cases that had to be prepared."""
    names = []
    with spying(Preparation, "prepare", lambda _, __, case: names.append(case.name)):
        densefield.train(data, run, **{"steps": 1, "cache": "keep"} | BRIEFLY | options)
    return names


def test_the_cache_gives_the_same_model_and_goes_when_the_run_ends(phantom, tmp_path):
    options = BRIEFLY | {"steps": 3, "ignore_label": 3, "spacing": (1.2, 1.2, 1.2), "patch_size": (8, 12, 12)}
    densefield.train(phantom, tmp_path / "memory", cache="memory", **options)
    assert len(prepared_by(phantom, tmp_path / "disk", cache="disk", **options)) == 6
    memory, disk = ((tmp_path / name / "weights.safetensors").read_bytes() for name in ("memory", "disk"))
    assert memory == disk
    assert not (tmp_path / "disk/cache").exists()


def test_only_a_large_data_set_is_cached_unasked(data, tmp_path, monkeypatch):
    written = []
    with spying(cache, "write_volume", lambda _, path, *__: written.append(path)):
        prepared_by(data, tmp_path / "small", cache="auto")
        assert written == []
        monkeypatch.setattr(cache, "memory_limit", lambda: 400_000)
        prepared_by(data, tmp_path / "large", cache="auto")
    assert len(written) == 4


def test_an_interrupted_run_prepares_only_what_is_missing_or_damaged(data, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(loop, "validate", interrupt)
        with pytest.raises(KeyboardInterrupt):
            prepared_by(data, tmp_path / "run", cache="disk")
    missing, short, changed, _ = (tmp_path / "run/cache").glob("*.case")
    missing.unlink()
    short.write_bytes(short.read_bytes()[:1000])
    changed.write_bytes(changed.read_bytes()[:1000] + b"damage" + changed.read_bytes()[1006:])
    assert len(prepared_by(data, tmp_path / "run", resume=True)) == 3


def test_other_labels_or_preprocessing_are_never_served_from_the_cache(data, tmp_path):
    run = tmp_path / "run"
    prepared_by(data, run)
    save(data / "masks/2.png", scan(9)[1])
    assert prepared_by(data, run, overwrite=True) == ["2"]
    assert len(prepared_by(data, run, overwrite=True, intensities="raw")) == 4
    assert len(list(run.glob("cache/*.case"))) == 4


def test_a_run_that_cannot_start_leaves_the_earlier_one_and_its_cache(data, tmp_path, monkeypatch):
    def out_of_memory(*_, **__):
        raise MemoryError

    prepared_by(data, tmp_path / "run")
    before = contents(tmp_path)
    monkeypatch.setattr(objective, "LabelledLoss", out_of_memory)
    for name in ("run", "new/run"):
        with pytest.raises(ValueError, match="Out of memory"):
            prepared_by(data, tmp_path / name, overwrite=True, intensities="raw")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("meanwhile", [(fit, "run_lines"), (Cache, "prepare")])
def test_a_run_that_began_in_the_folder_meanwhile_is_kept_with_its_cache(data, tmp_path, meanwhile):
    rival, run = tmp_path / "rival", tmp_path / "run"
    prepared_by(data, rival)
    with (
        spying(*meanwhile, lambda *_: shutil.copytree(rival, run, dirs_exist_ok=True)),
        pytest.raises(FileExistsError, match="Another run has begun"),
    ):
        prepared_by(data, run, seed=1)
    assert set(contents(rival).values()) <= set(contents(run).values())


def test_a_run_that_is_still_going_is_not_resumed(data, tmp_path):
    run, later = tmp_path / "run", tmp_path / "later"
    prepared_by(data, run)
    prepared_by(data, shutil.copytree(run, later), resume=True, steps=2)
    with (
        spying(Cache, "prepare", lambda *_: shutil.copytree(later, run, dirs_exist_ok=True)),
        pytest.raises(FileExistsError, match="Another process is training"),
    ):
        prepared_by(data, run, resume=True, steps=3)


def test_damage_to_any_byte_of_a_file_is_noticed(tmp_path):
    path = tmp_path / "a.case"
    write_volume(path, Volume.of(np.ones((1, 2, 2), np.float32), np.zeros((2, 2), np.uint8)), np.arange(2))
    sound = path.read_bytes()
    assert read_volume(path, verify=True)[1].tolist() == [0, 1]
    for index in (*range(128), len(sound) - 1):
        path.write_bytes(sound[:index] + (b"c" if sound[index] == ord("b") else b"b") + sound[index + 1 :])
        with pytest.raises(ValueError, match="checksum"):
            read_volume(path, verify=True)


def test_too_little_disk_is_refused_before_anything_is_written(data, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**8))
    with pytest.raises(OSError, match=r"need about 0.5 GB .* 0.1 GB is free"):
        prepared_by(data, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_users_own_files_are_never_deleted(data, tmp_path):
    own = save(tmp_path / "run/cache/own.png", scan(0)[0])
    with pytest.raises(FileExistsError, match="not a cache of densefield's"):
        prepared_by(data, tmp_path / "run")
    prepared_by(data, tmp_path / "run", cache="memory")
    prepared_by(data, tmp_path / "other")
    added = shutil.copy(own, tmp_path / "other/cache")
    prepared_by(data, tmp_path / "other", resume=True, cache="disk")
    assert sorted(map(str, tmp_path.glob("*/cache/*.[pc]*"))) == [added, str(own)]


@pytest.mark.skipif(not psutil.LINUX, reason="lists mapped files")
def test_no_file_stays_open_or_mapped_between_batches(tmp_path):
    def in_use():
        process = psutil.Process()
        return [file.path for file in (*process.open_files(), *process.memory_maps()) if file.path.endswith(".case")]

    image, classes = scan(0)
    classes[0] = IGNORED
    write_volume(tmp_path / "a.case", Volume.of(image[None].astype(np.float32), classes), np.zeros(1))
    stored = StoredVolumes(tmp_path, ["a.case"] * 40)
    sampler = PatchSampler(patch_size=(8, 8), spacing=(1.0, 1.0), batch_size=4, seed=0, foreground_share=0.5)
    validation = sampler.validation_batches(stored)
    batches = [sampler.training_batch(stored, 0), *validation]
    assert (len(batches), in_use()) == (11, [])
    held = stored[0]
    assert in_use()
    assert np.array_equal(held.classes, classes)


def test_intensity_samples_are_bounded_and_a_rare_label_keeps_its_own(tmp_path, monkeypatch):
    data = pictures(tmp_path, lambda classes: classes % 2, count=20)
    save(data / "masks/0.png", scan(0)[1])
    monkeypatch.setattr(fingerprint, "_MOST_SAMPLED_BYTES", 30_000)
    dataset = open_dataset(data)
    cases = examine(dataset, dataset.cases).cases
    samples = [structure.intensities for case in cases for structure in case.structures.values()]
    assert sum(sample.nbytes for sample in samples) <= 30_000
    assert all(sample.base is None for sample in samples)
    assert cases[0].structures[2].intensities.shape == (1, 1000)
