"""`refine` on files."""

import pickle

import nibabel
import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image as Picture
from result_folders import results_in
from speckle import ball, noisy_image, speckled

from densefield import evaluate, read_image, refine, refine_files
from densefield.images.files import write_image
from densefield.images.orientation import align

TRUTH = ball((16, 20, 16))  # as long in x as in z
PROBABILITIES, IMAGE = speckled(TRUTH), noisy_image(TRUTH, 2)
AFFINE = np.array([[0.8, 0, 0, -10], [0, 0.8, 0, 5], [0, 0, 2.5, 7], [0, 0, 0, 1]])
SPACING = (2.5, 0.8, 0.8)
FLAT = ball((30, 40))


def nifti(path, data, turn=None):
    """`data` is (z, y, x) or (C, z, y, x). With `turn`, the file stores the same anatomy along other axes."""
    image = nibabel.Nifti1Image(data.T, AFFINE)
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(image.as_reoriented(np.array(turn)) if turn else image, path)
    return path


def labels_of(*arguments, **options):
    (result,) = refine_files(*arguments, progress=False, **options)
    return read_image(result.path)


@pytest.fixture(scope="module")
def expected():
    return refine(PROBABILITIES, IMAGE, spacing=SPACING)


def test_nifti_keeps_its_geometry_and_each_image_adds_a_channel(tmp_path, expected):
    images = [nifti(tmp_path / "a.nii", IMAGE[0]), nifti(tmp_path / "b.nii", IMAGE[1], [[2, -1], [1, 1], [0, -1]])]
    (result,) = refine_files(
        nifti(tmp_path / "p.nii.gz", PROBABILITIES), images, out=tmp_path / "r.nii", probabilities=True
    )
    labels, probabilities = nibabel.load(tmp_path / "r.nii"), nibabel.load(tmp_path / "probabilities" / "r.nii")
    np.testing.assert_allclose(labels.affine, AFFINE, atol=1e-6)
    np.testing.assert_allclose(probabilities.get_fdata().T, expected, atol=1e-3)
    assert np.array_equal(labels.get_fdata().T, expected.argmax(0))
    assert result.changed == np.count_nonzero(expected.argmax(0) != PROBABILITIES.argmax(0))


def test_the_stored_order_of_axes_changes_nothing(tmp_path, expected):
    image, turned = (
        nifti(tmp_path / "i.nii", IMAGE),
        nifti(tmp_path / "p.nii", PROBABILITIES, [[1, -1], [2, 1], [0, 1]]),
    )
    labels = labels_of(turned, image, out=tmp_path / "r.nii")
    assert np.array_equal(labels.affine, read_image(turned).affine)
    assert np.array_equal(align(labels, read_image(image)).data[0], expected.argmax(0))


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a file was unpickled",)


@pytest.mark.parametrize("with_sibling", [False, True])
def test_an_nnunet_folder_follows_the_order_of_its_images(tmp_path, expected, with_sibling):
    turn, folder = [[2, 1], [1, -1], [0, 1]], tmp_path / "predicted"
    first = nifti(tmp_path / "images" / "case_1_0000.nii.gz", IMAGE[0], turn)
    nifti(tmp_path / "images" / "case_1_0001.nii.gz", IMAGE[1], turn)
    folder.mkdir()
    np.savez_compressed(
        folder / "case_1.npz", probabilities=read_image(nifti(tmp_path / "p.nii", PROBABILITIES, turn)).data
    )
    (folder / "case_1.pkl").write_bytes(pickle.dumps(Trap()))
    if with_sibling:
        nifti(folder / "case_1.nii.gz", 0 * TRUTH, turn)
    labels = labels_of(folder, tmp_path / "images", out=tmp_path / "out")
    assert [path.name for path in results_in(tmp_path / "out")] == ["case_1.nii.gz"]
    assert np.array_equal(labels.affine, read_image(first).affine)
    assert np.array_equal(align(labels, read_image(nifti(tmp_path / "t.nii", TRUTH))).data[0], expected.argmax(0))


def test_an_npz_alone_takes_the_geometry_of_the_label_map_beside_it(tmp_path):
    np.savez(tmp_path / "case.npz", probabilities=PROBABILITIES.astype(np.float16))
    sibling = nifti(tmp_path / "case.nii.gz", TRUTH)
    assert np.array_equal(labels_of(tmp_path / "case.npz", out=tmp_path / "r.nii").affine, read_image(sibling).affine)
    nifti(sibling, PROBABILITIES.argmax(0).T.astype(np.uint8))
    with pytest.raises(ValueError, match="swapped or flipped"):
        refine_files(tmp_path / "case.npz", out=tmp_path / "s.nii")


@pytest.mark.parametrize("layout", [PROBABILITIES, PROBABILITIES[1], np.moveaxis(PROBABILITIES, 0, -1)])
def test_an_image_settles_the_axes_of_a_bare_array(tmp_path, expected, layout):
    np.save(tmp_path / "p.npy", layout)
    labels = labels_of(tmp_path / "p.npy", nifti(tmp_path / "i.nii", IMAGE), out=tmp_path / "r.nii")
    assert np.array_equal(labels.data[0], expected.argmax(0))


def test_bare_arrays_take_a_spacing_and_give_arrays(tmp_path, expected):
    np.save(tmp_path / "p.npy", PROBABILITIES)
    np.save(tmp_path / "i.npy", np.moveaxis(IMAGE, 0, -1))
    refine_files(tmp_path / "p.npy", tmp_path / "i.npy", out=tmp_path / "r.npy", spacing=SPACING, probabilities=True)
    assert np.array_equal(np.load(tmp_path / "r.npy"), expected.argmax(0))
    np.testing.assert_allclose(np.load(tmp_path / "probabilities" / "r.npy"), expected, atol=1e-3)


def test_a_tiff_takes_its_images_calibration(tmp_path, expected):
    tifffile.imwrite(tmp_path / "p.tif", PROBABILITIES[1])
    metadata = {"axes": "ZCYX", "spacing": 2.5, "unit": "um"}
    tifffile.imwrite(tmp_path / "i.tif", IMAGE.swapaxes(0, 1), imagej=True, resolution=(1.25, 1.25), metadata=metadata)
    labels = labels_of(tmp_path / "p.tif", tmp_path / "i.tif", out=tmp_path / "r.tif")
    assert labels.spacing == pytest.approx((0.0025, 0.0008, 0.0008))
    assert np.array_equal(labels.data[0], expected.argmax(0))


@pytest.mark.parametrize("with_image", [False, True])
@pytest.mark.parametrize("name", ["pages.tif", "last.tif", "grey.png", "nnunet.npz"])
def test_a_pictures_probabilities_as_people_save_them(tmp_path, name, with_image):
    probabilities, path = speckled(FLAT), tmp_path / name
    tifffile.imwrite(tmp_path / "pages.tif", probabilities)
    tifffile.imwrite(tmp_path / "last.tif", np.moveaxis(probabilities, 0, -1))
    Picture.fromarray(np.rint(255 * probabilities[1]).astype(np.uint8)).convert("RGB").save(tmp_path / "grey.png")
    np.savez(tmp_path / "nnunet.npz", probabilities=probabilities[:, None])
    Picture.fromarray(noisy_image(FLAT)[0]).save(tmp_path / "photo.png")
    labels = labels_of(path, tmp_path / "photo.png" if with_image else None, out=tmp_path / "r.png")
    assert np.array_equal(labels.data[0], refine(probabilities, noisy_image(FLAT) if with_image else None).argmax(0))


def test_unnamed_tiff_axes_are_read_as_written_or_asked_about(tmp_path):
    tifffile.imwrite(tmp_path / "p.tif", PROBABILITIES)
    assert np.array_equal(
        labels_of(tmp_path / "p.tif", out=tmp_path / "r.tif").data[0], refine(PROBABILITIES).argmax(0)
    )
    tifffile.imwrite(tmp_path / "logits.tif", np.log(speckled(FLAT)) + 2)
    with pytest.raises(ValueError, match="slices or classes"):
        refine_files(tmp_path / "logits.tif", out=tmp_path / "s.tif", kind="logits")


def test_label_maps_come_back_in_their_own_values(tmp_path):
    Picture.fromarray(255 * speckled(FLAT).argmax(0).astype(np.uint8)).save(tmp_path / "mask.png")
    labels = labels_of(tmp_path / "mask.png", out=tmp_path / "r.png", kind="labels")
    assert np.mean(labels.data[0] == 255 * FLAT) > 0.98
    with pytest.raises(ValueError, match=r"case mask: .* kind to labels"):
        refine_files(tmp_path / "mask.png", out=tmp_path / "s.png")


def test_one_bad_case_does_not_stop_the_others(tmp_path):
    nifti(tmp_path / "in" / "bad.nii", PROBABILITIES * np.nan)
    nifti(tmp_path / "in" / "good.nii", PROBABILITIES)
    (tmp_path / "in" / "cut.npy").write_bytes(b"\x93NUMPY\x01\x00")
    with pytest.raises(ValueError, match=r"2 of 3 scans failed.*\ncase bad: .*NaN.*\ncase cut: .*damaged"):
        refine_files(tmp_path / "in", out=tmp_path / "out", progress=False)
    assert [path.name for path in results_in(tmp_path / "out")] == ["good.nii"]


def test_nothing_is_replaced_unasked_and_no_input_ever(tmp_path):
    prediction, image = nifti(tmp_path / "in" / "p.nii", PROBABILITIES), nifti(tmp_path / "images" / "p.nii", IMAGE)
    refine_files(prediction, out=tmp_path / "r.nii", probabilities=True)
    with pytest.raises(FileExistsError, match="--overwrite"):
        refine_files(prediction, out=tmp_path / "r.nii")
    refine_files(prediction, out=tmp_path / "r.nii", overwrite=True)
    assert not (tmp_path / "probabilities" / "r.nii").exists()
    for given, images, out in ((prediction, image, image), (prediction.parent, None, prediction.parent)):
        with pytest.raises(ValueError, match="destroy the input"):
            refine_files(given, images, out=out, overwrite=True)


def test_files_that_do_not_go_together_are_named(tmp_path):
    prediction, out = nifti(tmp_path / "in" / "p.nii", PROBABILITIES), tmp_path / "r.nii"
    other = nifti(tmp_path / "images" / "other.nii", IMAGE[:, 1:])
    with pytest.raises(ValueError, match=r"other\.nii does not match .*16×20×15.*16×20×16"):
        refine_files(prediction, other, out=out)
    with pytest.raises(ValueError, match=r"no partner in .*images: p\n"):
        refine_files(prediction.parent, other.parent, out=tmp_path / "out")
    with pytest.raises(ValueError, match="named like a file"):
        refine_files(prediction.parent, out=out)
    with pytest.raises(ValueError, match="can hold a label map"):
        refine_files(prediction, out=tmp_path / "r.jpg")
    with pytest.raises(ValueError, match="states"):
        refine_files(prediction, out=out, spacing=(1, 1, 1))
    assert not out.exists()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"probabilities": np.array([Trap()], object)}, "object values"),
        ({"softmax": PROBABILITIES}, "nnU-Net 1"),
        ({"a": PROBABILITIES, "b": PROBABILITIES}, "holds a, b"),
    ],
)
def test_other_archives_are_explained(tmp_path, arrays, message):
    np.savez(tmp_path / "p.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        refine_files(tmp_path / "p.npz", out=tmp_path / "r.npy")


def test_an_array_that_claims_too_many_voxels_is_refused_unread(tmp_path):
    with (tmp_path / "p.npy").open("wb") as stream:
        np.lib.format.write_array_header_1_0(
            stream, {"descr": "<f4", "fortran_order": False, "shape": (2, 10**6, 10**6)}
        )
    with pytest.raises(ValueError, match="over the limit"):
        refine_files(tmp_path / "p.npy", out=tmp_path / "r.npy")


@pytest.mark.parametrize("tile", [None, 64])
def test_naming_an_arrays_axes_is_as_good_as_transposing_it(tmp_path, tile):
    scan = nifti(tmp_path / "scan.nii", IMAGE, turn=[[0, -1], [1, 1], [2, 1]])
    np.save(tmp_path / "zyx.npy", PROBABILITIES[..., ::-1])
    np.save(tmp_path / "xyz.npy", PROBABILITIES[..., ::-1].transpose(0, 3, 2, 1))
    plain = labels_of(tmp_path / "zyx.npy", scan, out=tmp_path / "a.nii", tile=tile)
    named = labels_of(tmp_path / "xyz.npy", scan, out=tmp_path / "folder", axes="CXYZ", tile=tile)
    np.testing.assert_array_equal(named.data, plain.data)
    np.testing.assert_array_equal(named.affine, read_image(scan).affine)


@pytest.mark.parametrize("layout", ["{0}/{0}_trans.nii", "{0}/FLAIR/FLAIR_prob.nii", "{0}_prob.nii", "pred_{0}.nii"])
def test_predictions_are_found_as_other_tools_name_them(tmp_path, layout, expected):
    for name in "ab":
        nifti(tmp_path / "outputs" / layout.format(name), PROBABILITIES)
        nifti(tmp_path / "scans" / f"{name}.nii", IMAGE)
        nifti(tmp_path / "labels" / f"{name}.nii", expected.argmax(0).astype(np.uint8))
    refine_files(tmp_path / "outputs", tmp_path / "scans", out=tmp_path / "out", progress=False)
    assert [row["dice"] for row in evaluate(tmp_path / "out", tmp_path / "labels").rows] == [1, 1]


def test_a_folder_of_pickles_is_told_how_to_save_them(tmp_path):
    (tmp_path / "a.pt").touch()
    with pytest.raises(FileNotFoundError, match=r"numpy\.save"):
        refine_files(tmp_path, out=tmp_path / "out")


def test_a_store_that_holds_an_input_is_not_replaced(tmp_path):
    store, mask = tmp_path / "all.zarr", nifti(tmp_path / "mask.nii", TRUTH)
    zarr.open_group(store, mode="w")
    write_image(store / "raw.zarr", read_image(nifti(tmp_path / "scan.nii", IMAGE)))
    with pytest.raises(ValueError, match="would destroy the input"):
        refine_files(mask, store / "raw.zarr", out=store, kind="labels", overwrite=True)
    assert read_image(store / "raw.zarr").data.shape == IMAGE.shape


def test_results_may_not_hide_a_folder_for_each_case(tmp_path):
    nifti(tmp_path / "a" / "a_seg.nii", TRUTH)
    with pytest.raises(ValueError, match="holds inputs"):
        refine_files(tmp_path, out=tmp_path, kind="labels")


def test_a_prediction_never_passes_for_a_label_map(tmp_path):
    nifti(tmp_path / "outputs" / "a.nii", TRUTH)
    nifti(tmp_path / "labels" / "a_pred.nii", TRUTH)
    with pytest.raises(ValueError, match="no partner"):
        evaluate(tmp_path / "outputs", tmp_path / "labels")
