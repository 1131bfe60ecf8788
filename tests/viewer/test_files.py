import nibabel
import numpy as np
import pytest
from napari.layers import Image as ImageLayer
from napari.layers import Labels
from npe2 import PluginManifest
from stroked_scenes import material

import densefield
from densefield.images.files import WRITABLE
from densefield.images.names import SUFFIXES
from densefield.napari.files import get_reader
from densefield.napari.layers import as_image

AFFINE = np.array([[0, -0.8, 0, 30], [0.5, 0, 0, -12], [0, 0, 3, 7], [0, 0, 0, 1]])


@pytest.fixture
def scan(tmp_path):
    """A scan that is not stored upright, beside strokes that are stored another way still."""
    image, strokes, _ = material((6, 48, 56))
    nibabel.Nifti1Image(image[0].T, AFFINE).to_filename(tmp_path / "scan.nii.gz")
    turned = nibabel.Nifti1Image(strokes.T, AFFINE).as_reoriented([[1, -1], [0, 1], [2, -1]])
    turned.to_filename(tmp_path / "scan_strokes.nii.gz")
    return tmp_path / "scan.nii.gz"


def open_file(user, path):
    return user.viewer.open(path, plugin="densefield")


def test_the_manifest_lists_every_format():
    manifest = PluginManifest.from_distribution("densefield")
    manifest.validate_imports()
    assert {pattern[1:] for pattern in manifest.contributions.readers[0].filename_patterns} == set(SUFFIXES)
    assert set(manifest.contributions.writers[0].filename_extensions) == set(WRITABLE)


def test_the_reader_declines_what_is_not_ours(tmp_path):
    assert get_reader(str(tmp_path / "points.csv")) is None
    assert get_reader(str(tmp_path)) is None


def test_a_saved_mask_is_the_one_that_the_command_writes(user, scan, tmp_path):
    [image] = open_file(user, scan)
    np.testing.assert_allclose(image.scale, (3, 0.8, 0.5))
    [strokes] = open_file(user, tmp_path / "scan_strokes.nii.gz")
    np.testing.assert_array_equal(strokes.data, material((6, 48, 56))[1])
    user.press("Update mask")
    user.viewer.layers["scan mask"].save(str(tmp_path / "viewer.nii.gz"), plugin="densefield")
    densefield.propagate_files(scan, tmp_path / "scan_strokes.nii.gz", out=tmp_path / "command.nii.gz")
    saved = nibabel.load(tmp_path / "viewer.nii.gz")
    np.testing.assert_allclose(saved.affine, AFFINE, atol=1e-6)
    np.testing.assert_array_equal(saved.dataobj, nibabel.load(tmp_path / "command.nii.gz").dataobj)


def test_a_changed_scale_is_the_spacing_and_the_orientation_stays(user, scan, tmp_path):
    [image] = open_file(user, scan)
    image.scale = (6, 0.8, 0.5)
    user.press("New strokes")
    user.viewer.layers["scan strokes"].save(str(tmp_path / "new.nii.gz"), plugin="densefield")
    np.testing.assert_allclose(nibabel.load(tmp_path / "new.nii.gz").affine, AFFINE * [1, 1, 2, 1], atol=1e-6)


def test_an_open_scan_is_not_saved_over(user, scan):
    open_file(user, scan)
    user.press("New strokes")
    before = scan.read_bytes()
    with pytest.raises(OSError, match="would destroy the input"):
        user.viewer.layers["scan strokes"].save(str(scan), plugin="densefield")
    assert scan.read_bytes() == before


def test_units_are_converted(user):
    layer = user.viewer.add_image(np.zeros((8, 8)), scale=(2, 4), units="um")
    np.testing.assert_allclose(as_image([layer], 2).spacing, (0.002, 0.004))


def test_channels_open_as_layers_of_one_image(user, tmp_path):
    data = np.random.default_rng(0).random((2, 5, 8, 3), np.float32)
    densefield.write_image(tmp_path / "a.ome.tif", densefield.Image.from_array(data, (2, 1, 1)))
    layers = open_file(user, tmp_path / "a.ome.tif")
    assert user.panel.paint.images.chosen == layers
    np.testing.assert_array_equal(as_image(layers, 3).data, data)


@pytest.mark.parametrize(
    ("name", "run", "kind"),
    [
        ("masks/a.png", 10, Labels),
        ("a_scribbles.png", 10, Labels),
        ("images/a.png", 10, ImageLayer),
        ("stroke_01.png", 10, ImageLayer),
        ("tumor.png", 1, ImageLayer),
    ],
)
def test_a_label_map_is_told_by_its_name_and_its_values(user, tmp_path, name, run, kind):
    path = tmp_path / "data" / name
    path.parent.mkdir(parents=True)
    values = np.arange(900).reshape(1, 30, 30) // run % 50
    densefield.write_image(path, densefield.Image.from_array(values.astype(np.uint8)))
    assert type(open_file(user, path)[0]) is kind
