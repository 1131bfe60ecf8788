"""Data sets in the shapes in which they are downloaded."""

import json
import shutil
import warnings

import h5py
import numpy as np
import pytest
from empty_files import cases_to_predict, files_of, touch
from small_scans import save, scan

import densefield
from densefield.datasets.inputs import InputSpec
from densefield.datasets.layouts import open_dataset
from densefield.datasets.references import pair_files

TOWNS = ("aachen", "bochum", "ulm")
WORDS = ("ash", "birch", "cedar", "elm", "fir", "oak")
# A scan, its label map, and other files that come with each case.
LAYOUTS = {
    "voc": ("JPEGImages/2007_0{n}.jpg", "SegmentationClass/2007_0{n}.png", "SegmentationObject/2007_0{n}.png"),
    "isic": ("Task1-2_Training_Input/ISIC_0{n}.jpg", "Task1_Training_GroundTruth/ISIC_0{n}_segmentation.png"),
    "cityscapes": (
        "leftImg8bit/train/{town}/{town}_00{n}_000019_leftImg8bit.png",
        "gtFine/train/{town}/{town}_00{n}_000019_gtFine_labelIds.png",
        "gtFine/train/{town}/{town}_00{n}_000019_gtFine_instanceIds.png",
        "gtFine/train/{town}/{town}_00{n}_000019_gtFine_color.png",
    ),
    "cellpose": ("well_{n}.tif", "well_{n}_masks.tif", "well_{n}_flows.tif"),
    "acdc": (
        "training/patient{m}/patient{m}_frame{frame}.nii.gz",
        "training/patient{m}/patient{m}_frame{frame}_gt.nii.gz",
        "training/patient{m}/patient{m}_4d.nii.gz",
    ),
    "bids": (
        "sub-{n}/anat/sub-{n}_T1w.nii",
        "derivatives/labels/sub-{n}/anat/sub-{n}_T1w_seg.nii",
        "sub-{n}/anat/sub-{n}_T2w.nii",
    ),
    "drive": ("training/images/{n}_training.tif", "training/1st_manual/{n}_manual1.gif"),
    "chase": ("Image_0{n}L.jpg", "Image_0{n}L_1stHO.png"),
    "tracking": ("0{m}/t00{k}.tif", "0{m}_GT/SEG/man_seg00{k}.tif"),
    "prefixes": ("volume-{n}.nii", "segmentation-{n}.nii"),
    "plain words": ("{word}.bmp", "{word}-Mask.bmp"),
    "no telling word": ("b/{word}.png", "a/{word}.png"),
    "no telling ending": ("{word}_b.png", "{word}_a.png"),
    "only the suffix": ("pairs/{n}.jpg", "pairs/{n}.png"),
    "telling word on both sides": ("tumour/{n}.png", "tumour_outline/{n}.png"),
    "splits in names of folders": ("train_images/{word}.png", "train_masks/{word}_mask.gif"),
    "classes in folders": ("benign/benign ({n}).png", "benign/benign ({n})_mask.png"),
    "overlays": ("raw/{n}.png", "truth/{n}.png", "overlays/{n}.png"),
    "parts": ("volume_pt{k}/volume-{n}.nii", "segmentations/segmentation-{n}.nii"),
    "leading zeros": ("pics/{n}.png", "gt/00{n}.png"),
    "one unnamed file a subject": ("s{n}/ct.nii", "s{n}/drawing.nii"),
}


def lay_out(folder, patterns, count=6):
    """Write the files, and return each scan with its label map."""
    pairs = set()
    for n in range(count):
        image, classes = scan(n, (2, 24, 32) if ".nii" in patterns[0] else (24, 32))
        frame = "01" if n % 2 == 0 else f"{n + 8:02}"
        fields = {"n": n, "m": n // 2, "k": n % 2, "frame": frame, "town": TOWNS[n % 3], "word": WORDS[n % 6]}
        paths = [folder / pattern.format(**fields) for pattern in patterns]
        for path in paths:
            is_mask = path == paths[1] or "gtFine" in path.name or "Object" in path.parent.name
            save(path, classes * np.uint8(100) if is_mask else image)
        pairs.add((paths[0], paths[1]))
    return pairs


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_scan_is_paired_with_its_own_label_map(tmp_path, layout):
    pairs = lay_out(tmp_path, LAYOUTS[layout])
    dataset = open_dataset(tmp_path)
    assert {(*case.images, case.label) for case in dataset.every_case} == pairs
    assert len({case.name for case in dataset.cases}) == 6
    assert not densefield.check(tmp_path, progress=False).errors


@pytest.mark.parametrize("layout", ["voc", "cityscapes", "prefixes", "acdc", "bids", "drive", "no telling word"])
def test_predict_and_evaluate_find_the_same_cases(tmp_path, layout):
    pairs = lay_out(tmp_path / "data", LAYOUTS[layout])
    with warnings.catch_warnings(action="ignore"):  # of the other files
        cases = cases_to_predict([tmp_path / "data"], InputSpec())
    assert {case.images[0] for case in cases} == {image for image, _ in pairs}
    predicted = touch(tmp_path / "predicted", *(f"{case.name}.png" for case in cases))
    assert {label for *_, label in pair_files(predicted, tmp_path / "data")[0]} == {label for _, label in pairs}


def test_check_prints_the_pairing_and_lists_it(tmp_path):
    lay_out(tmp_path, LAYOUTS["cellpose"])
    result = densefield.check(tmp_path, progress=False)
    assert result.summary["pairs"] == "6, such as well_0.tif with well_0_masks.tif"
    assert (result.rows[5]["images"], result.rows[5]["label map"]) == ("well_5.tif", "well_5_masks.tif")


def test_the_frames_of_a_patient_stay_together(tmp_path):
    lay_out(tmp_path, LAYOUTS["acdc"])
    assert [case.subject for case in open_dataset(tmp_path).cases] == list("112233")


@pytest.mark.parametrize(
    "patterns",
    [
        ("{s}annot/{{n}}.png", "{s}/{{n}}.png"),
        ("{s}Masks/{{n}}.png", "{s}Images/{{n}}.png"),
        ("{s}_{{n}}_anno.png", "{s}_{{n}}.png"),
    ],
)
def test_splits_are_found_in_joined_words_and_in_names(tmp_path, patterns):
    for split in ("train", "test"):
        lay_out(tmp_path, [pattern.format(s=split) for pattern in patterns[::-1]], 3)
    dataset = open_dataset(tmp_path)
    assert [case.name for case in dataset.cases if case.label] == ["train_0", "train_1", "train_2"]
    assert all("test" in case.label.relative_to(tmp_path).parts[0] for case in dataset.test_cases)


def test_one_mask_in_a_plain_folder_costs_it_no_scan(tmp_path):
    lay_out(tmp_path, ("scan{n}.png", "scan{n}_seg.png", "scan{n}_later.png"), 1)
    save(tmp_path / "other.png", scan(1)[0])
    assert [case.name for case in cases_to_predict([tmp_path], InputSpec())] == ["other", "scan0", "scan0_later"]


def test_a_folder_of_label_maps_is_not_paired_with_itself(tmp_path):
    names = [f"{kind}_{n}.png" for kind in ("liver", "tumor") for n in range(3)]
    for name in names:
        save(tmp_path / "truth" / name, scan(0)[1])
    assert len(pair_files(touch(tmp_path / "predicted", *names), tmp_path / "truth")[0]) == 6


def test_a_folder_named_images_does_not_give_way_to_another(tmp_path):
    lay_out(tmp_path, ("examples/e{n}.png", "examples/e{n}_seg.png", "images/{word}.png"))
    assert [case.name for case in open_dataset(tmp_path).cases] == list(WORDS)


def test_splits_that_reuse_names_are_paired_apart(tmp_path):
    for split in ("Training", "Test"):
        lay_out(tmp_path, (f"{split}_Input/{{n}}.png", f"{split}_Truth/{{n}}_gt.png"), 3)
    dataset = open_dataset(tmp_path)
    assert [case.name for case in dataset.test_cases] == ["test_0", "test_1", "test_2"]
    assert dataset.test_cases[1].label == tmp_path / "Test_Truth/1_gt.png"


def test_a_scan_with_no_label_map_is_unlabelled_and_a_label_map_with_no_scan_is_an_error(tmp_path):
    lay_out(tmp_path, LAYOUTS["cellpose"])
    (tmp_path / "well_4_masks.tif").unlink()
    assert files_of(open_dataset(tmp_path).cases)["well_4"] == ["well_4.tif"]
    assert len(open_dataset(tmp_path).cases) == 6
    (tmp_path / "well_2.tif").unlink()
    assert any("well_2_masks.tif has no partner" in error.text for error in densefield.check(tmp_path).errors)


def test_two_raters_are_asked_about(tmp_path):
    lay_out(tmp_path, LAYOUTS["chase"])
    for path in tmp_path.glob("*1stHO.png"):
        shutil.copy(path, tmp_path / path.name.replace("1st", "2nd"))
    (error,) = densefield.check(tmp_path, progress=False).errors
    assert "Image_00L_1stHO.png, Image_00L_2ndHO.png: name it with --label-file" in error.text
    assert open_dataset(tmp_path, label_file="2ndHO").cases[0].label.name == "Image_00L_2ndHO.png"
    with pytest.raises(ValueError, match="Name one of those"):
        open_dataset(tmp_path, label_file="third")


def test_a_field_of_view_is_not_chosen_because_the_test_cases_have_one_too(tmp_path):
    lay_out(tmp_path, (*LAYOUTS["drive"], "training/mask/{n}_training_mask.gif"))
    lay_out(tmp_path, ("test/images/1{n}_test.tif", "test/mask/1{n}_test_mask.gif"))
    assert not open_dataset(tmp_path).has_pairs


def test_two_scans_for_one_label_map_are_asked_about(tmp_path):
    lay_out(tmp_path, ("{n}_t1.png", "{n}_seg.png", "{n}_flair.png"))
    with pytest.raises(ValueError, match="pairs with several scans"):
        open_dataset(tmp_path)


def test_scans_that_only_look_paired_are_no_data_set(tmp_path):
    for n in range(4):
        for name in (f"two/left/{n}.png", f"two/right/{n}.png", f"flat/{n}.png", f"flat/{n}_tumour.png"):
            save(tmp_path / name, scan(n)[0])
    assert not open_dataset(tmp_path / "two").has_pairs
    assert len(cases_to_predict([tmp_path / "flat"], InputSpec())) == 8


def test_predictions_are_never_taken_for_label_maps(tmp_path):
    lay_out(tmp_path, ("scans/{n}.png", "result/{n}.png"))
    assert open_dataset(tmp_path).has_pairs
    touch(tmp_path / "result", ".densefield-outputs")
    with pytest.raises(FileNotFoundError, match="not laid out"):
        open_dataset(tmp_path)


def test_named_channels_stay_channels_beside_derived_label_maps(tmp_path):
    lay_out(tmp_path, LAYOUTS["bids"])
    needs = InputSpec(channel_names=("anat/T1w", "anat/T2w"), channel_files="named")
    with pytest.warns(UserWarning, match="derivatives"):
        assert files_of(cases_to_predict([tmp_path], needs))["sub-0"] == ["sub-0_T1w.nii", "sub-0_T2w.nii"]


@pytest.mark.parametrize("names", [("raw", "label"), ("volumes/raw", "volumes/labels/ids"), ("ct", "liver_mask")])
def test_one_hdf5_file_may_hold_both(tmp_path, names):
    for n in range(3):
        with h5py.File(tmp_path / f"{n}.h5", "w") as file:
            file[names[0]], classes = scan(n)
            if n:
                file[names[1]] = classes
    result = densefield.check(tmp_path, progress=False)
    assert not result.errors
    assert [row.get("voxels of 1") for row in result.rows] == [None, 80, 80]


def test_nnunet_may_list_its_cases(tmp_path, monkeypatch):
    monkeypatch.setenv("SCANS", str(tmp_path / "elsewhere"))
    cases = {"Case_A": {"images": ["$SCANS/t1.nii", "$SCANS/t2.nii"], "label": "drawn/a.nii"}}
    description = {"channel_names": {"0": "T1", "1": "T2"}, "labels": {"background": 0, "a": 1}, "dataset": cases}
    (tmp_path / "dataset.json").write_text(json.dumps(description))
    (case,) = open_dataset(tmp_path).cases
    assert (case.name, case.images[1], case.label) == (
        "Case_A",
        tmp_path / "elsewhere/t2.nii",
        tmp_path / "drawn/a.nii",
    )
    for wrong, message in (({"a": {"images": "a.nii"}}, "Write it like"), ({"../a": cases["Case_A"]}, "Rename")):
        (tmp_path / "dataset.json").write_text(json.dumps(description | {"dataset": wrong}))
        with pytest.raises(ValueError, match=message):
            open_dataset(tmp_path)


@pytest.mark.parametrize("count", [6, 20])
def test_scenes_with_34_classes_are_not_taken_for_instances(tmp_path, count):
    random = np.random.default_rng(0)
    brightness = random.permutation(34) * 7
    for n in range(count):
        blocks = np.append([0, 0, 0], random.choice(34, 21)).reshape(4, 6)
        labels = blocks.repeat(8, 0).repeat(8, 1).astype(np.uint8)
        save(tmp_path / f"images/{n}.png", (brightness[labels] + random.integers(0, 12, labels.shape)).astype(np.uint8))
        save(tmp_path / f"labels/{n}.png", labels)
    result = densefield.check(tmp_path, progress=False)
    assert not result.errors
    assert sum(line.startswith("label ") for line in result.summary) > 30
