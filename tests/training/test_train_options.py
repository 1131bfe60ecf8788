"""Networks, CRFs, presets and settings files, through `train`."""

import json

import numpy as np
import pytest
import tifffile
import timm
import torch
from PIL import Image as Picture
from run_folders import csv_rows
from safetensors.torch import load_file, save_file

import densefield
from densefield import Kernel
from densefield.cli import main
from densefield.datasets import write_phantom_dataset
from densefield.options.files import read_toml
from densefield.training.settings import parse_settings, read_config

TINY = {"filters": 4, "patch_size": (8, 16, 16), "device": "cpu", "progress": False}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder, generator = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for kind, values in (("images", (256, (40, 50, 3))), ("masks", (3, (40, 50)))):
        (folder / kind).mkdir()
        for number in range(2):
            Picture.fromarray(generator.integers(values[0], size=values[1], dtype=np.uint8)).save(
                folder / kind / f"{number}.png"
            )
    return folder


@pytest.mark.parametrize(
    ("preset", "patch", "appearance", "smoothness", "iterations"),
    [
        ("ct-arteries", (16, 256, 256), (6.39, 4.09, 1.10), (3.40, 4.83), 3),
        ("wmh", (16, 200, 200), (3.85, 4.46, 4.83), (1.41, 0.11), 1),
        ("isles", (16, 200, 200), (9.75, 8.74, 7.05), (2.34, 1.35), 2),
        ("pets", (256, 256), (1, 160, 3), (1, 3), 10),
        ("micro-ct", (256, 256), (1, 160, 3), (1, 3), 10),
    ],
)
def test_each_preset_has_its_papers_values_and_takes_a_step(
    phantom, photos, tmp_path, preset, patch, appearance, smoothness, iterations
):
    data = {"pets": photos, "micro-ct": tmp_path / "rock"}.get(preset, phantom)
    if preset == "micro-ct":
        tifffile.imwrite(tmp_path / "rock.tif", np.random.default_rng(0).integers(2, size=(5, 40, 40), dtype=np.uint8))
        densefield.simulate([tmp_path / "rock.tif"], data)
    # The papers' own widths and patches take minutes a step on a CPU.
    small = {"patch_size": (16, 32, 32)} if len(patch) == 3 else {"filters": 4}
    model = densefield.train(data, tmp_path / "run", preset=preset, steps=1, progress=False, **small)
    settings, network, (first, second) = (
        parse_settings({"preset": preset}),
        model.description.network,
        model.crf.kernels,
    )
    assert settings.patch_size == patch
    assert (first.weight, first.position_sigma, first.feature_sigma) == appearance
    assert (second.weight, second.position_sigma, model.crf.iterations) == (*smoothness, iterations)
    assert model.description.crf.position_unit == "voxels"
    assert network.strides == ((2,) * len(patch),) * 4
    if len(patch) == 3:
        assert (network.filters, network.pooling, first.reference) == ((32, 64, 128, 256, 512), "average", "posterior")
    else:
        assert (settings.filters, first.reference, model.crf.weights.ndim) == ((64,), "image", 3)
    (row,) = csv_rows(tmp_path / "run" / "history.csv")
    assert float(row["learning_rate"]) == (2e-4 if len(patch) == 3 else 1e-3)
    values = [[row["value"] for row in csv_rows(tmp_path / "run" / "crf.csv") if row["step"] == step] for step in "01"]
    assert values[0] != values[1]


def test_a_photos_feature_sigma_is_in_grey_levels(photos, tmp_path):
    model = densefield.train(photos, tmp_path, steps=1, filters=2, crf="intensity", feature_sigma=40, progress=False)
    model.crf.backend = "exact"  # a lattice would also depend on where the grey levels start
    raw = densefield.read_image(photos / "images" / "0.png").data
    prepared = torch.from_numpy(model.description.preprocessing(raw, None))[None]
    expected = model.crf(model.network(prepared), torch.from_numpy(raw)[None])
    torch.testing.assert_close(model(prepared), expected, atol=1e-3, rtol=0)


def test_a_preset_gives_way_to_a_file_and_the_file_to_flags(phantom, tmp_path):
    (config := tmp_path / "mine.toml").write_text('preset = "wmh"\niterations = 4\nfilters = 3\nseed = 5\n')
    flags = f"--config {config} --out {tmp_path / 'run'} --steps 1 --seed 0 --no-wide-upsampling --patch-size 8 16 16"
    main(["train", *flags.split(), str(phantom)])
    settings = json.loads((tmp_path / "run" / "training.json").read_text())["settings"]
    names = ("loss", "iterations", "filters", "seed", "wide_upsampling")
    assert [settings[name] for name in names] == ["dice", 4, [3], 0, False]
    main(["train", str(phantom), *flags.split(), "--resume"])


@pytest.mark.parametrize("encoder", ["resnet50", "vgg16", "timm:resnet18"])
def test_a_preset_with_another_encoder_leaves_it_its_own_width(encoder):
    settings = parse_settings({"preset": "pets", "encoder": encoder})
    assert (settings.filters, settings.normalize_logits) == (None, True)


def test_a_settings_file_is_read_however_it_was_typed(tmp_path):
    (clean := tmp_path / "a.toml").write_text('crf = "intensity"\nlearn_sigmas = true\nposition_sigma = [2.0]\n')
    (typed := tmp_path / "b.toml").write_bytes(
        b'\xef\xbb\xbfCRF = "Intensity"\r\n\r\nLearn-Sigmas=true\r\nposition-sigma=2'
    )
    assert parse_settings(read_config(typed)) == parse_settings(read_config(clean))


@pytest.mark.parametrize(("typed", "folder"), [("Net.pt", "settings"), ("~/Net.pt", "home")])
def test_weights_in_a_settings_file_start_from_its_folder_or_from_home(tmp_path, monkeypatch, typed, folder):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    (config := tmp_path / "settings/a.toml").parent.mkdir()
    config.write_text(f'encoder_weights = "{typed}"')
    assert read_config(config)["encoder_weights"] == tmp_path / folder / "Net.pt"


def test_folders_and_patterns_in_a_settings_file_keep_their_capitals(tmp_path):
    config = tmp_path / "settings.toml"
    config.write_text("init = 'Runs/Liver'\nsubject = '^(\\D+)'")
    assert read_config(config) == {"init": tmp_path / "Runs/Liver", "subject": r"^(\D+)"}
    config.write_text("dense = 'Masks.csv'")
    assert read_toml(config) == {"dense": "Masks.csv"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("crf = intensity", "not valid TOML.*line 1"),
        ("learn_sigma = true", "no setting 'learn_sigma'. Did you mean learn_sigmas"),
        ("seed = 1\nSeed = 2", "seed is set twice"),
        ("[[kernels]]\nsigma = 2", "no kernel setting 'sigma'"),
        ("[[kernels]]\nposition_sigma = -2", "position_sigma is -2"),
        ("position_sigma = 2\n[[kernels]]\nweight = 2", "kernels replaces position_sigma"),
        ('[[kernels]]\nreference = "features"', "FL-CRF level"),
        ('crf = "spatial"\n[[kernels]]\nreference = "image"', "both say what the CRF compares"),
        ("[[kernels]]\nfeature_sigma = 0.1", "nothing to compare"),
        ("filters = []", "filters is empty"),
    ],
)
def test_a_mistake_in_a_settings_file_is_named(tmp_path, text, message):
    (config := tmp_path / "settings.toml").write_text(text)
    with pytest.raises(ValueError, match=message):
        parse_settings(read_config(config))


def test_the_run_records_every_parameter_of_every_kernel_at_every_epoch(phantom, tmp_path):
    kernels = [Kernel(reference="image", position_sigma=(2, 3, 4)), Kernel(reference="posterior"), Kernel()]
    options = {"kernels": kernels, "learn_sigmas": True, "warm_up": 0, "steps": 41, **TINY}
    model = densefield.train(phantom, tmp_path, **options)
    rows = csv_rows(tmp_path / "crf.csv")
    epochs = [(row["epoch"], row["step"]) for row in csv_rows(tmp_path / "history.csv")]
    assert sorted({(row["epoch"], row["step"]) for row in rows}) == [("0", "0"), *epochs]

    def at(step, parameter):
        return [float(row["value"]) for row in rows if (row["step"], row["parameter"]) == (str(step), parameter)]

    best = json.loads((tmp_path / "training.json").read_text())["best_step"]
    assert at(0, "position_sigma") == [2, 3, 4, 1, 1]
    for name in ("position_sigma", "feature_sigma"):
        learned = [value for kernel in model.crf.sigmas() if name in kernel for value in kernel[name].tolist()]
        assert at(best, name) == pytest.approx(learned)
        assert all(now != before for now, before in zip(at(best, name), at(0, name), strict=True))
    assert at(best, "weight") == pytest.approx(model.crf.weights.flatten().tolist())
    assert at(best, "compatibility") == pytest.approx(model.crf.compatibility.flatten().tolist())
    assert (tmp_path / "crf.png").read_bytes().startswith(b"\x89PNG")

    densefield.train(phantom, tmp_path, resume=True, **options | {"steps": 42})
    assert [row for row in csv_rows(tmp_path / "crf.csv") if row["step"] != "42"] == rows
    densefield.train(phantom, tmp_path, overwrite=True, crf="none", steps=1, **TINY)
    assert not list(tmp_path.glob("crf.*"))


@pytest.mark.parametrize("level", ["e5", "d4", "d1"])
def test_an_fl_crf_gets_its_depth_trains_its_head_and_predicts_in_windows(phantom, tmp_path, level):
    model = densefield.train(phantom, tmp_path, crf=level, steps=2, **TINY)
    assert load_file(tmp_path / "checkpoint.safetensors")["optimizer.network.feature_head.weight/step"] == 2
    scan = next((phantom / "imagesTs").iterdir())
    before = model.predict(scan, probabilities=True).probabilities.data
    model.network.feature_head.weight.data *= 30
    assert not np.array_equal(model.predict(scan, probabilities=True).probabilities.data, before)


@pytest.mark.parametrize("flags", ["--encoder resnet34", "--encoder vgg16 --decoder fcn8", "--decoder fcn8 --loss ce"])
def test_other_networks_train_and_predict_from_flags(phantom, tmp_path, flags):
    main(["train", str(phantom), "--out", str(tmp_path), "--steps", "1", "--filters", "2", *flags.split()])
    model = densefield.load(tmp_path)
    assert (model.description.network.levels, model.crf is None) == (5, False)
    assert model.predict(next((phantom / "imagesTs").iterdir())).labels.data.shape == (1, 16, 24, 24)


def test_dropout_follows_the_seed_and_leaves_the_callers_generator_alone(tmp_path):
    write_phantom_dataset(tmp_path / "data", training=1, test=1, shape=(32, 32))
    for name, seed in (("a", 1), ("b", 2)):
        state = torch.manual_seed(seed).get_state()
        densefield.train(
            tmp_path / "data", tmp_path / name, encoder="vgg16", decoder="fcn8", filters=2, steps=2, progress=False
        )
        assert torch.equal(torch.get_rng_state(), state)
    assert len({(tmp_path / name / "weights.safetensors").read_bytes() for name in "ab"}) == 1


def test_a_pretrained_run_starts_from_the_weights_and_then_needs_them_no_more(photos, tmp_path):
    source = timm.create_model("test_resnet")
    save_file(source.state_dict(), file := tmp_path / "model.safetensors")
    options = {"encoder": "timm:test_resnet", "encoder_weights": file, "progress": False}
    densefield.train(photos, tmp_path / "run", steps=1, **options)
    file.unlink()
    model = densefield.train(photos, tmp_path / "run", steps=2, resume=True, **options)
    torch.testing.assert_close(
        model.network.encoder.stages[0].conv1[0].weight, source.conv1[0].weight, atol=1e-3, rtol=0
    )
    means = [channel.mean / 255 for channel in model.description.preprocessing.normalization]
    assert means == pytest.approx(source.pretrained_cfg["mean"])
    assert str(tmp_path) not in (tmp_path / "run" / "model.json").read_text()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"encoder": "timm:resnet18"}, "is 2D.*--slices"),
        ({"pretrained": True}, "Only timm's"),
        ({"crf": "e4", "levels": 3}, "ends at e3"),
        ({"crf": "d1", "decoder": "fcn8"}, "FCN-8 has no level"),
        ({"feature_sigma": (1, 2)}, r"one for each label \(4\)"),
        ({"smoothness_sigma": (1, 2)}, "smoothness_sigma has 2 values"),
        ({"preset": "pets"}, "3D.*--slices.*preset pets"),
        ({"preset": "micro-ct"}, "case .*whole numbers from 0 to 255"),
        ({"kernels": [Kernel()], "crf": "none"}, "cannot go with"),
    ],
)
def test_options_that_do_not_go_together_are_refused_before_training(phantom, tmp_path, setting, message):
    with pytest.raises(ValueError, match=message):
        densefield.train(phantom, tmp_path / "run", steps=1, progress=False, **setting)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("given", "sigmas"),
    [
        ({"preset": "wmh", "crf": "intensity"}, ((4.46,), (4.83,))),
        ({"preset": "wmh", "crf": "e1", "intensities": "per-image"}, ((4.46,), (4.83,))),
        ({"preset": "wmh", "spacing": (2, 2, 2)}, (None, (4.83,))),
        ({"preset": "pets", "crf": "posterior"}, ((160,), None)),
        ({"preset": "pets", "intensities": "per-image"}, ((160,), None)),
    ],
)
def test_a_presets_sigma_is_dropped_where_its_unit_would_change(given, sigmas):
    settings = parse_settings(given)
    assert (settings.position_sigma, settings.feature_sigma) == sigmas


def test_options_of_a_kernel_that_is_not_there_are_pointed_out():
    with pytest.warns(UserWarning, match="no effect: position_sigma"):
        parse_settings({"crf": "spatial", "position_sigma": 9, "learn_sigmas": True})


def test_resizing_sets_the_patch_and_scales_the_crfs_reach(phantom, tmp_path):
    options = {"slices": True, "steps": 1, "filters": 2, "progress": False}
    small, large = (densefield.train(phantom, tmp_path / str(n), resize=(n, n), **options) for n in (24, 200))
    assert large.description.patch_size == (200, 200)
    assert large.crf.kernels[0].position_sigma > 2 * small.crf.kernels[0].position_sigma
