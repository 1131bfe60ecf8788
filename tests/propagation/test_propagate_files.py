from dataclasses import replace

import nibabel
import numpy as np
import PIL.Image
import pytest
from stroked_scenes import dice, material, organ

import densefield
from densefield import Image, propagate, propagate_files, read_image, write_image
from densefield.images.labels import read_labels


def save(path, array):
    path.parent.mkdir(exist_ok=True, parents=True)
    write_image(path, Image.from_array(array))
    return path


def as_bytes(image):
    return np.clip(64 + 100 * image, 0, 255).astype(np.uint8)


@pytest.fixture
def pair(tmp_path):
    image, strokes, _ = organ()
    return save(tmp_path / "scan.tif", image), save(tmp_path / "strokes.png", strokes[None])


@pytest.fixture
def folders(tmp_path):
    for number, noise in enumerate((0.1, 0.2, 0.3)):
        image, strokes, _ = organ(noise)
        save(tmp_path / "images" / f"stroke{number}.png", as_bytes(image))
        save(tmp_path / "scribbles" / f"stroke{number}_Scribbles.png", strokes[None])
    return tmp_path / "images", tmp_path / "scribbles"


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd", ".mha", ".ome.tif", ".h5", ".mrc", ".ome.zarr"])
def test_the_command_gives_what_python_does_with_the_files_geometry(suffix, tmp_path, command):
    image, strokes, _ = material((6, 48, 48))
    for name, data in (("scan", image), ("strokes", strokes[None])):
        write_image(tmp_path / f"{name}{suffix}", Image.from_array(data, spacing=(4, 1, 1)))
    out = tmp_path / f"mask{suffix}"
    command("propagate", tmp_path / f"scan{suffix}", tmp_path / f"strokes{suffix}", "--out", out, "--probabilities")
    expected = propagate(read_image(tmp_path / f"scan{suffix}"), strokes)
    np.testing.assert_array_equal(read_image(out).data, expected.labels.data)
    np.testing.assert_allclose(read_image(out).spacing, (4, 1, 1))
    [probabilities] = (tmp_path / "probabilities").iterdir()
    np.testing.assert_allclose(read_image(probabilities).data, expected.probabilities.data, atol=1e-6)


def test_strokes_may_be_stored_in_another_orientation(tmp_path):
    image, strokes, _ = material((6, 48, 48))
    nibabel.Nifti1Image(image[0].T, np.diag([1, 1, 3, 1])).to_filename(tmp_path / "scan.nii")
    drawn = nibabel.Nifti1Image(strokes.T, np.diag([1, 1, 3, 1]))
    drawn.as_reoriented([[1, -1], [2, 1], [0, -1]]).to_filename(tmp_path / "strokes.nii")
    propagate_files(tmp_path / "scan.nii", tmp_path / "strokes.nii", out=tmp_path / "mask.nii")
    expected = propagate(image, strokes, spacing=(3, 1, 1)).labels.data[0]
    np.testing.assert_array_equal(np.asarray(nibabel.load(tmp_path / "mask.nii").dataobj).T, expected)


def test_colour_strokes_give_a_mask_in_their_colours(pair, tmp_path, command):
    _, strokes, truth = organ()
    PIL.Image.fromarray(np.array([[255, 255, 255], [0, 0, 255], [255, 0, 0]], np.uint8)[strokes]).save(pair[1])
    command("propagate", *pair, "--out", tmp_path / "mask.png")
    mask = np.asarray(PIL.Image.open(tmp_path / "mask.png"))
    assert dice((mask == [255, 0, 0]).all(-1), truth == 2) > 0.96


def test_black_strokes_on_white_need_to_be_told_which_is_blank(pair, tmp_path, command):
    _, strokes, truth = organ()
    PIL.Image.fromarray(np.array([255, 0, 100], np.uint8)[strokes]).save(pair[1])
    with pytest.raises(SystemExit, match="Give 255 as the option unlabelled"):
        command("propagate", *pair, "--out", tmp_path / "mask.png")
    command("propagate", *pair, "--out", tmp_path / "mask.png", "--unlabelled", "#FFFFFF")
    assert dice(read_image(tmp_path / "mask.png").data[0] == 100, truth == 2) > 0.96


def test_strokes_on_a_transparent_layer_are_read(pair, tmp_path):
    _, strokes, truth = organ()
    layer = np.array([[0, 0, 0, 0], [0, 0, 255, 255], [255, 0, 0, 255]], np.uint8)[strokes]
    PIL.Image.fromarray(layer).save(pair[1])
    propagate_files(*pair, out=tmp_path / "mask.png")
    assert dice(read_image(tmp_path / "mask.png").data[0] == 255, truth == 2) > 0.96


def test_the_names_of_segments_are_kept(tmp_path):
    image, strokes, _ = material((6, 48, 48))
    write_image(tmp_path / "scan.nrrd", Image.from_array(image, (1, 1, 1)))
    names = {1: "pore", 2: "grain"}
    scan = read_image(tmp_path / "scan.nrrd")
    write_image(tmp_path / "a.seg.nrrd", replace(scan, data=strokes[None], label_names=names))
    propagate_files(tmp_path / "scan.nrrd", tmp_path / "a.seg.nrrd", out=tmp_path / "mask.seg.nrrd")
    assert read_labels(tmp_path / "mask.seg.nrrd").label_names == names


def test_train_takes_a_folder_of_masks_as_it_is(folders, tmp_path, command, capsys):
    command("propagate", *folders, "--out", tmp_path / "masks")
    assert "Wrote 3 mask(s)" in capsys.readouterr().out
    with pytest.warns(UserWarning, match="No case uses .* scribbles/"):
        densefield.train(tmp_path, tmp_path / "run", steps=1, filters=4, crf="none", progress=False)
    assert densefield.load(tmp_path / "run").description.label_values == (1, 2)


def test_images_without_strokes_are_named_and_strokes_without_an_image_refused(folders, tmp_path, command, capsys):
    images, scribbles = folders
    (scribbles / "stroke1_Scribbles.png").unlink()
    command("propagate", *folders, "--out", tmp_path / "masks")
    assert "got no mask: stroke1." in capsys.readouterr().out
    (images / "stroke2.png").unlink()
    with pytest.raises(ValueError, match=r"no partner .*stroke2_Scribbles"):
        propagate_files(*folders, out=tmp_path / "others")
    assert not (tmp_path / "others").exists()


def test_strokes_may_lie_beside_their_images(folders, tmp_path):
    images, scribbles = folders
    with pytest.raises(ValueError, match="no file in it is named as strokes"):
        propagate_files(images, images, out=tmp_path / "masks")
    for path in list(scribbles.iterdir()):
        path.rename(images / path.name)
    result = propagate_files(images, images, out=tmp_path / "masks", progress=False)
    assert [path.name for path in result.masks] == ["stroke0.png", "stroke1.png", "stroke2.png"]


def test_numbered_channels_are_one_image(tmp_path):
    image, strokes, truth = organ()
    save(tmp_path / "images" / "a_0000.tif", np.zeros_like(image))
    save(tmp_path / "images" / "a_0001.tif", image)
    save(tmp_path / "strokes" / "a.tif", strokes[None])
    [mask] = propagate_files(tmp_path / "images", tmp_path / "strokes", out=tmp_path / "masks").masks
    assert dice(read_image(mask).data[0] == 2, truth == 2) > 0.96


def test_a_folder_of_slices_is_one_volume(tmp_path):
    image, strokes, truth = material((6, 48, 48))
    for index, plane in enumerate(image[0]):
        save(tmp_path / "stack" / f"slice_{index}.tif", plane[None])
    [mask] = propagate_files(tmp_path / "stack", save(tmp_path / "a.tif", strokes[None]), out=tmp_path / "masks").masks
    assert (read_image(mask).data[0] == truth).mean() > 0.9


def test_a_bad_case_does_not_stop_the_others(folders, tmp_path):
    write_image(folders[1] / "stroke0_Scribbles.png", Image.from_array(organ()[1][None] // 2), overwrite=True)
    with pytest.raises(ValueError, match=r"(?s)1 of 3 scans failed.*case stroke0: the strokes have only one label"):
        propagate_files(*folders, out=tmp_path / "masks", progress=False)
    assert sorted(path.name for path in (tmp_path / "masks").glob("*.png")) == ["stroke1.png", "stroke2.png"]


def test_nothing_is_overwritten_unasked_and_inputs_never(pair, tmp_path):
    propagate_files(*pair, out=tmp_path / "mask.png")
    with pytest.raises(FileExistsError, match="--overwrite"):
        propagate_files(*pair, out=tmp_path / "mask.png")
    propagate_files(*pair, out=tmp_path / "mask.png", overwrite=True)
    for path in pair:
        with pytest.raises(ValueError, match="would destroy the input"):
            propagate_files(*pair, out=path, overwrite=True)


def test_a_mask_that_was_corrected_by_hand_is_kept(folders, tmp_path):
    mask = propagate_files(*folders, out=tmp_path / "masks", progress=False).masks[0]
    write_image(mask, Image.from_array(organ()[2][None].astype(np.uint8) + 1), overwrite=True)
    with pytest.raises(FileExistsError, match="may be your own work"):
        propagate_files(*folders, out=tmp_path / "masks", overwrite=True)


def test_swapped_arguments_are_refused(folders, tmp_path):
    images, scribbles = folders
    with pytest.raises(ValueError, match="or be an image"):
        propagate_files(scribbles / "stroke0_Scribbles.png", images / "stroke0.png", out=tmp_path / "mask.png")
