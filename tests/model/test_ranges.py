"""A scan far from the training scans is refused, in a data set and in prediction, and a near one is not."""

import json
from dataclasses import replace

import numpy as np
import pytest
from untrained import saved

import densefield
from densefield import Image

QUICK = {"steps": 1, "filters": 4, "crf": "none", "progress": False}
ONE_MM = (1.0, 1.0, 1.0)
LABELS = np.pad(np.ones((6, 6, 6), np.uint8), 5)


def noise(seed):
    return np.random.default_rng(seed).normal(size=(1, *LABELS.shape)).astype(np.float32)


def ct(seed=9):
    units = 40 + 160.0 * LABELS + 20 * noise(seed)
    units[:, :3] -= 1040
    return units


def mri(seed=9):
    return 80 + 80.0 * LABELS + 12 * noise(seed)


def stating(modality, data):
    return replace(Image.from_array(data), modality=modality)


def fitted(images, voxel_size=ONE_MM, **options):
    return densefield.fit([(image, LABELS) for image in images], voxel_size=voxel_size, **QUICK | options)


def padded(data, value):
    return np.pad(data, ((0, 0), (0, 0), (0, 0), (20, 20)), constant_values=value)


def with_value(data, place, value):
    data[0][place] = value
    return data


def to_range(data, top):
    return top * (data - data.min()) / np.ptp(data)


@pytest.fixture(scope="module", params=[1, 4], ids=["one scan", "four scans"])
def ct_model(request):
    return fitted(map(ct, range(request.param)))


@pytest.fixture(scope="module")
def mri_model():
    return fitted(map(mri, range(3)))


NOT_CT = {
    "as stored": ct() + 1024,
    "as stored, mostly air": np.concatenate([ct(), *(ct(seed)[:, :3] for seed in range(12))], axis=1) + 1024,
    "as stored, padded": padded(ct() + 1024, -2000),
    "shifted twice": ct() - 1024,
    "windowed": ct().clip(-100, 200),
    "in a soft-tissue window": ct().clip(-150, 350),
    "cut off above": ct().clip(max=200),
    "windowed to bytes": to_range(ct().clip(-160, 240), 255).round(),
    "0 to 1": to_range(ct(), 1),
    "0 to 255": to_range(ct(), 255),
    "z-scored": (ct() - ct().mean()) / ct().std(),
    "a tenth": ct() / 10,
    "half": ct() / 2,
    "MRI": mri(),
    "bright MRI": 30 * mri(),
}
STILL_CT = {
    "another patient": ct() + 25,
    "padded with -3024": padded(ct(), -3024),
    "padded with -32768": padded(ct(), -32768),
    "padded with 0": padded(ct(), 0),
    "without air": ct()[:, 3:],
    "fat for air": ct() + 900 * (ct() < -500),
    "only air": ct()[:, :3],
    "only background": ct()[:, 11:],
    "a tight crop": ct()[:, 4:12, 4:11, 4:12],
    "much larger": np.tile(ct(), (1, 1, 3, 3)),
    "in a window that hides nothing": ct().clip(-1000, 400),
    "with metal": with_value(ct(), np.s_[4:7, :3, :3], 3071),
    "with a dead voxel": with_value(ct(), np.s_[8, 0, 0], -1e30),
}


@pytest.mark.parametrize("name", NOT_CT)
def test_a_ct_model_refuses_another_scale(ct_model, name):
    with pytest.raises(ValueError, match=r"intensities .*\d.*training scans.*--allow-unusual"):
        ct_model.predict(NOT_CT[name], ONE_MM)


@pytest.mark.parametrize("name", STILL_CT)
def test_a_ct_model_takes_any_ct(ct_model, name):
    ct_model.predict(STILL_CT[name], ONE_MM)


def test_a_model_of_a_crop_takes_the_scan_with_its_air():
    model = fitted([ct().clip(min=0) + 10 * noise(1)], channel_names=["CT"])
    model.predict(padded(ct(), -1000), ONE_MM)


@pytest.mark.parametrize("gain", [1e-4, 1e4])
def test_an_mri_model_takes_any_gain(mri_model, gain):
    mri_model.predict(stating("MR", gain * mri()), ONE_MM)


def test_what_a_file_states_counts(ct_model, mri_model):
    with pytest.raises(ValueError, match="it is MR, but the training scans are CT"):
        ct_model.predict(stating("MR", ct()), ONE_MM)
    with pytest.raises(ValueError, match="intensities"):
        mri_model.predict(stating("CT", ct()), ONE_MM)
    with pytest.raises(ValueError, match="it is CT, but the training scans are MR"):
        fitted([mri()], channel_names=["T1"]).predict(stating("CT", mri()), ONE_MM)
    ct_model.predict(stating("OT", ct()), ONE_MM)


def test_a_saturated_region_is_refused_but_a_bright_lesion_is_not(mri_model):
    for region, value in ((np.s_[0, :4, :4], 65535), (np.s_[:4, :4, :4], 2000)):
        with pytest.raises(ValueError, match="saturated region"):
            mri_model.predict(with_value(mri(), region, value), ONE_MM)
    mri_model.predict(with_value(mri(), np.s_[0, :4, :4], 2000 + 12 * noise(0)[0, 0, :4, :4]), ONE_MM)


def test_a_drawing_has_no_saturated_region():
    shades = LABELS[None] + 0.1 * np.roll(LABELS, 3, 0)
    assert fitted([shades, shades + 5 * LABELS]).description.label_values == (0, 1)


def test_ct_and_signed_mri_are_told_apart_where_no_file_states_which(mri_model):
    with pytest.raises(ValueError, match="same kind of scan"):
        mri_model.predict(ct(), ONE_MM)
    with pytest.raises(ValueError, match="same kind of scan"):
        fitted([ct(0), ct(1)]).predict(1500.0 * LABELS + 330 * noise(9), ONE_MM)


@pytest.mark.parametrize("spacing", [(1e-3,) * 3, (0.1,) * 3, (10,) * 3, (1e3,) * 3, (1, 1e3, 1e3), (0.1, 0.2, 0.2)])
def test_a_voxel_size_in_the_wrong_unit_is_refused(mri_model, spacing):
    with pytest.raises(ValueError, match=r"voxel size .* field of view .* have 1×1×1 mm and 16×16×16 mm"):
        mri_model.predict(mri(), spacing)


def test_other_scanners_voxel_sizes_pass(mri_model):
    mri_model.predict(mri(), (0.4, 0.4, 0.4))
    mri_model.predict(mri()[:, :4], (5, 1, 1))
    mri_model.predict(np.tile(mri(), (1, 4, 4, 4)), (0.2, 0.2, 0.2))


def test_a_model_without_a_voxel_size_needs_none():
    fitted([mri()], None).predict(mri())
    fitted([mri()], in_voxels=True).predict(mri(), (100, 100, 100))


@pytest.mark.parametrize(("data", "size"), [(ct() + 1024, 1), (ct().clip(-100, 200), 1), (ct(), 0.1), (ct(), 0.001)])
def test_whole_and_tiled_refuse_alike_unless_allowed(ct_model, tmp_path, data, size):
    ct_model.save(tmp_path / "run")
    path = saved(tmp_path / "in/a.h5", data, (size,) * 3)
    messages = set()
    for tile in (None, 8):
        options = {"out": tmp_path / f"{tile}", "tile": tile, "progress": False}
        with pytest.raises(ValueError, match="--allow-unusual") as raised:
            densefield.predict(tmp_path / "run", path, **options)
        messages.add(str(raised.value))
        assert densefield.predict(tmp_path / "run", path, allow_unusual=True, **options)
    assert len(messages) == 1


def test_a_model_without_a_record_still_predicts(ct_model, tmp_path):
    ct_model.save(tmp_path)
    assert densefield.load(tmp_path).description.trained_on == ct_model.description.trained_on
    content = json.loads((tmp_path / "model.json").read_text())
    del content["trained_on"]
    (tmp_path / "model.json").write_text(json.dumps(content))
    densefield.load(tmp_path).predict(ct() + 1024, ONE_MM)


@pytest.mark.parametrize(
    ("images", "name", "kind"),
    [
        ([ct()], None, "clipped"),
        ([with_value(ct(), np.s_[:3], -3024)], None, "clipped"),
        ([with_value(ct(), np.s_[8, 0, 0], -32768)], None, "clipped"),
        ([mri()], "chest_ct", "clipped"),
        ([stating("CT", ct()[:, ::-1].clip(min=-100))], None, "clipped"),
        ([stating("MR", ct())], None, "per-image"),
        ([ct()], "MRI", "per-image"),
        ([ct()], "zscore", "per-image"),
        ([ct()], "rescale_to_0_1", "per-image"),
        ([ct()], "noNorm", "raw"),
        ([mri().round()], "rgb_to_0_1", "8-bit"),
        ([mri()], "SPECT", "per-image"),
        ([with_value(20 * mri(), np.s_[0, 0, 0], -1000)], None, "per-image"),
        ([1500.0 * LABELS + 330 * noise(0)], None, "per-image"),
        ([-1500.0 * LABELS + 600 * noise(0)], None, "per-image"),
        ([np.random.default_rng(0).uniform(-3142, 3142, (1, *LABELS.shape))], None, "per-image"),
    ],
)
def test_a_channel_is_scaled_by_what_is_stated_and_only_then_by_its_values(images, name, kind):
    (normalization,) = fitted(images, channel_names=name).description.preprocessing.normalization
    assert normalization.kind == kind


def test_a_saturated_voxel_in_a_small_label_does_not_widen_the_ct_window():
    image = with_value(ct(), np.s_[6, 6:8, 6:8], 1e6)
    (window,) = fitted([image]).description.preprocessing.normalization
    assert window.high < 300


def named(images, voxel_size=ONE_MM, **options):
    """The numbers of the pairs that `fit` calls unusual."""
    with pytest.raises(ValueError, match="allow_unusual=True") as raised:
        fitted(images, voxel_size, **options)
    return sorted(int(line.split()[1]) for line in str(raised.value).splitlines() if " is unlike " in line)


@pytest.mark.parametrize("change", [lambda x: x + 1024, lambda x: to_range(x, 1), lambda x: to_range(x, 255)])
@pytest.mark.parametrize("odd", [[4], [0, 3], [0, 2, 4], [0, 1, 2, 3, 5]])
@pytest.mark.parametrize("name", [None, "CT"])
def test_the_fewer_cases_on_another_scale_are_named(change, odd, name):
    images = [change(ct(seed)) if seed in odd else ct(seed) for seed in range(6)]
    assert named(images, channel_names=name) == (odd if len(odd) <= 3 else [4])


def test_cases_of_another_window_modality_or_unit_are_named():
    assert named([ct(0), ct(1).clip(-100, 200), ct(2)]) == [1]
    assert named([stating("MR", mri(0)), stating("MR", mri(1)), stating("CT", ct())]) == [2]
    assert named(map(mri, range(4)), [ONE_MM, (0.1,) * 3, ONE_MM, (1.2,) * 3]) == [1]
    assert len(named(map(mri, range(4)), [ONE_MM, ONE_MM, (1e3,) * 3, (1e3,) * 3])) == 2


def test_a_mixed_set_trains_if_allowed_and_a_varied_one_anyway():
    images = [ct(0), ct(1), ct(2) + 1024]
    fitted(images, allow_unusual=True, validation_share=0).predict(ct() + 1024, ONE_MM)
    fitted([mri(0), 1e4 * mri(1), mri(2) / 100])
    fitted([ct(0), 40 + 160.0 * LABELS + 20 * noise(1), with_value(ct(2), np.s_[:3], -3024)])


def test_a_set_in_which_only_some_state_a_voxel_size_is_refused():
    sizes = [ONE_MM, None, ONE_MM]
    with pytest.raises(ValueError, match=r"no voxel size.*pair 1\. Give each its own in voxel_size.*in_voxels=True"):
        fitted(map(mri, range(3)), sizes, allow_unusual=True)
    fitted(map(mri, range(3)), sizes, in_voxels=True)


def write_set(folder, images, part="Tr"):
    for index, image in enumerate(images):
        saved(folder / f"images{part}/{part}{index}.nii", image, ONE_MM)
        saved(folder / f"labels{part}/{part}{index}.nii", LABELS[None], ONE_MM)
    return folder


def test_check_and_compare_name_the_case_too(tmp_path):
    data = write_set(tmp_path / "data", [ct(0), ct(1), ct(2) + 1024, ct(3)])
    assert [problem.cases for problem in densefield.check(data, progress=False).errors] == [("Tr2",)]
    assert not densefield.check(data, allow_unusual=True, progress=False).errors
    with pytest.raises(ValueError, match=r"Tr2 is unlike.*--allow-unusual"):
        densefield.compare(data, tmp_path / "out", steps=2, progress=False)


def test_a_data_set_that_names_another_modality_is_refused(tmp_path):
    fitted([mri()], channel_names=["MRI"]).save(tmp_path / "run")
    data = write_set(tmp_path / "data", [ct()])
    (data / "dataset.json").write_text('{"modality": {"0": "CT"}}')
    with pytest.raises(ValueError, match="CT and MRI"):
        densefield.predict(tmp_path / "run", data, out=tmp_path / "out", progress=False)


def test_a_turned_copy_of_a_training_scan_among_the_test_scans_is_an_error(tmp_path):
    write_set(tmp_path, [mri(0), mri(1)])
    write_set(tmp_path, [mri(2), np.flip(mri(1), 2).swapaxes(1, 3)], "Ts")
    (error,) = densefield.check(tmp_path, progress=False).errors
    assert (error.kind, error.cases) == ("duplicate images", ("Tr1", "Ts1"))
