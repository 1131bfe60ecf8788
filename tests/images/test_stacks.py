from dataclasses import replace

import numpy as np
import PIL.Image
import pytest
import tifffile

from densefield.images import guards
from densefield.images.files import read_image, write_image
from densefield.images.formats.stacks import holds_slices, read_stack
from densefield.images.image import GREY, RGB, UnorientedHeader
from densefield.images.labels import read_labels

RED, GREEN, BLACK = (255, 0, 0), (0, 255, 0), (0, 0, 0)


def write_slices(folder, names, **options):
    """Fill each slice with its index in `names`."""
    folder.mkdir(exist_ok=True)
    for index, name in enumerate(names):
        pixels = np.full((6, 8), index, np.uint8)
        if ".tif" in name.lower():
            tifffile.imwrite(folder / name, pixels, **options)
        else:
            PIL.Image.fromarray(pixels).save(folder / name)
    return folder


@pytest.mark.parametrize(
    "names",
    [
        [f"slice_{number}.png" for number in range(8, 12)],
        [f"slice-{number}.tif" for number in range(8, 12)],
        [f"scan 2.5um_{number:04}_c1.tif" for number in (0, 100, 200)],
        [f"z{number}.tif" for number in range(-2, 3)],
        [f"z{number:+}.tif" for number in range(-2, 3)],
        [f"z_{number}.tif" for number in range(-11, -8)],
        [f"z_{number}.tif" for number in range(-3, 1)],
        [f"z_{number}.tif" for number in (-1.0, -0.5, -0.0, 0.5)],
        [f"stack_-{number:04}.tif" for number in range(10)],
        [f"{number:g}mm.png" for number in (-0.5, -0.25, 0, 0.25, 0.5, 0.75, 1)],
        [f"z{number}.png" for number in ("0.33", "0.67", "1.00")],
        [f"v1.{number}.png" for number in range(1, 13)],
        ["Срез 1.TIF", "срез 2.tiff", "срез 3.Tif"],
        ["1.jpg", "2.JPEG"],
    ],
    ids=lambda names: names[0],
)
def test_slices_follow_their_numbers(tmp_path, names):
    folder = write_slices(tmp_path / "岩 sample", names)
    image = read_image(folder)
    assert image.data.shape == (1, len(names), 6, 8)
    assert image.data[0, :, 0, 0].tolist() == list(range(len(names)))
    assert (image.spacing, image.unit, type(image.header)) == (None, None, UnorientedHeader)
    assert holds_slices(folder)


def test_logs_previews_and_litter_are_passed_over(tmp_path):
    write_slices(tmp_path, ["x_rec0001.tif", "x_rec0002.tif", "x_rec_spr.tif", "x_rec_spr.bmp"])
    for name in ("x.log", "._x_rec0001.tif", ".DS_Store", "Thumbs.db"):
        (tmp_path / name).write_text("not a slice")
    write_slices(tmp_path / "masks", ["1.png"])
    assert read_image(tmp_path).data.shape == (1, 2, 6, 8)
    assert holds_slices(tmp_path)


def test_colour_slices_keep_their_channels(tmp_path):
    volume = np.random.default_rng(0).integers(0, 256, (4, 6, 8, 3), dtype=np.uint8)
    for index, pixels in enumerate(volume):
        PIL.Image.fromarray(pixels).save(tmp_path / f"{index}.png")
    image = read_image(tmp_path)
    np.testing.assert_array_equal(image.data, volume.transpose(3, 0, 1, 2))
    assert image.channel_names == RGB


@pytest.mark.parametrize("axes", ["CYX", "CZYX", "ZCYX", "YXC", "ZYXC"])
@pytest.mark.parametrize("channels", [2, 4])
def test_axes_reach_the_slices_without_their_z(tmp_path, axes, channels):
    volume = np.random.default_rng(0).integers(0, 999, (channels, 5, 6, 8), dtype=np.uint16)
    for index, pixels in enumerate(volume.swapaxes(0, 1)):
        stored = np.moveaxis(pixels, 0, -1) if axes.endswith("C") else pixels
        photometric = "rgb" if stored.shape[-1] == 4 else "minisblack"  # as tifffile does by default
        tifffile.imwrite(tmp_path / f"{index}.tif", stored, photometric=photometric)
    np.testing.assert_array_equal(read_image(tmp_path, axes=axes).data, volume)


@pytest.mark.parametrize("axes", ["ZYX", "CZYX"])
def test_axes_do_not_make_slices_of_a_folder_of_volumes(tmp_path, axes):
    for index in range(2):
        tifffile.imwrite(tmp_path / f"{index}.tif", np.zeros((5, 6, 8), np.uint8))
    with pytest.raises(ValueError, match="is a volume of 5 slices"):
        read_image(tmp_path, axes=axes)


def test_folder_of_one_slice_is_2d(tmp_path):
    image = read_image(write_slices(tmp_path, ["1.png"]))
    assert (image.data.shape, image.channel_names) == ((1, 6, 8), GREY)
    assert not holds_slices(tmp_path)


@pytest.mark.parametrize(
    ("stems", "message", "are_slices"),
    [
        ("s1 s2 s3 s5", r"missing the slice\(s\) numbered 4; .* s3\.png and s5\.png", True),
        ("s-0 s-100 s-400", "numbered 200, 300;", True),
        ("z-2 z-1 z1", "numbered 0;", True),
        ("z0.5 z1.0 z2.0", r"numbered 1\.5;", True),
        ("1 2 9000000000", "numbered 3, 4, .* 12 and 8,999,999,987 more", True),
        ("s0 s2 s5", r"uneven steps: 2 at the least, but 3 between s2\.png and s5\.png", True),
        ("s1 s01 s2", r"s01\.png and s1\.png, which have the same number", True),
        ("z001_c1 z001_c2 z002_c1 z002_c2", r"2 numbers \(1 to 2 and 1 to 2\), as in z001_c1\.png, z001_c2", True),
        ("im1 im2 im3 mask1 mask2", r"2 patterns .*im1\.png and 2 like it, mask1\.png and 1 like it", False),
        ("cat dog", r"2 patterns of name \(cat\.png, dog\.png\)", False),
    ],
)
def test_names_that_make_no_single_run_are_explained(tmp_path, stems, message, are_slices):
    write_slices(tmp_path, [f"{stem}.png" for stem in stems.split()])
    assert holds_slices(tmp_path) == are_slices
    with pytest.raises(ValueError, match=message):
        read_image(tmp_path)


@pytest.mark.parametrize(
    ("pixels", "options", "message"),
    [
        (np.zeros((6, 9), np.uint8), {}, "has 9×6 pixels"),
        (np.zeros((6, 8), np.uint16), {}, "has .* of uint16, but"),
        (np.zeros((6, 8, 3), np.uint8), {}, r"has .* 3 channel\(s\)"),
        (np.zeros((6, 8), np.uint8), {"resolution": (500, 500), "resolutionunit": "centimeter"}, r"has .*0\.02 mm"),
        (np.zeros((5, 6, 8), np.uint8), {}, "is a volume of 5 slices"),
    ],
)
def test_slice_unlike_the_first_is_named(tmp_path, pixels, options, message):
    write_slices(tmp_path, ["1.tif", "2.tif", "3.tif"])
    tifffile.imwrite(tmp_path / "2.tif", pixels, **options)
    with pytest.raises(ValueError, match=rf"2\.tif {message}"):
        read_image(tmp_path)


def test_damaged_slice_is_named(tmp_path):
    last = write_slices(tmp_path, ["1.tif", "2.tif", "3.tif"]) / "3.tif"
    whole = last.read_bytes()
    for length in (0, 6, 40, len(whole) - 5):
        last.write_bytes(whole[:length])
        assert holds_slices(tmp_path)
        with pytest.raises(ValueError, match=r"3\.tif"):
            read_image(tmp_path)


def test_folders_of_other_things_say_what_they_hold(tmp_path):
    with pytest.raises(ValueError, match="it is empty"):
        read_image(tmp_path)
    write_slices(tmp_path / "scan", ["1.png", "2.png"])
    with pytest.raises(ValueError, match="it holds scan/"):
        read_image(tmp_path)
    write_image(tmp_path / "scan/mask.nii.gz", read_image(tmp_path / "scan"))
    assert not holds_slices(tmp_path / "scan")
    with pytest.raises(ValueError, match=r"holds mask\.nii\.gz"):
        read_image(tmp_path / "scan")


@pytest.mark.parametrize(("depth", "options"), [(5, {}), (3, {"photometric": "rgb", "planarconfig": "separate"})])
def test_numbered_volumes_are_no_slices(tmp_path, depth, options):
    for number in (1, 2):
        tifffile.imwrite(tmp_path / f"case{number}.tif", np.zeros((depth, 6, 8), np.float32), **options)
    assert not holds_slices(tmp_path)
    with pytest.raises(ValueError, match=r"case1\.tif (is a volume|.*unclear which holds channels)"):
        read_image(tmp_path)


IMAGEJ = {"imagej": True, "resolution": (4, 2)}
OME_SIZES = {"PhysicalSizeX": 0.25, "PhysicalSizeY": 0.5, "PhysicalSizeZ": 3}


@pytest.mark.parametrize(
    "options", [IMAGEJ | {"metadata": {"unit": "um", "spacing": 3}}, {"ome": True, "metadata": OME_SIZES}]
)
def test_stated_slice_distance_is_used(tmp_path, options):
    image = read_image(write_slices(tmp_path, ["1.tif", "2.tif"], **options))
    assert (image.spacing, image.unit) == ((0.003, 0.0005, 0.00025), "mm")


@pytest.mark.parametrize(
    ("names", "metadata"),
    [(["1.tif", "2.tif"], {"unit": "um"}), (["0.tif", "100.tif"], {"unit": "um", "spacing": 3})],
    ids=["not stated", "slices left out"],
)
def test_pixel_size_without_a_reliable_distance_warns(tmp_path, names, metadata):
    write_slices(tmp_path, names, **IMAGEJ, metadata=metadata)
    with pytest.warns(UserWarning, match="no reliable distance"):
        image = read_image(tmp_path)
    assert (image.spacing, image.unit) == (None, None)


def read_with_palettes(folder, palettes):
    """Slice n holds only the index n."""
    write_slices(folder, [f"{index}.png" for index in range(len(palettes))])
    return read_stack(folder, lambda path: replace(read_labels(path), palette=palettes[int(path.stem)]))


def test_palettes_that_agree_where_they_are_used_are_merged(tmp_path):
    palettes = [{0: BLACK, 1: BLACK}, {0: BLACK, 1: RED}, {0: BLACK, 1: RED, 2: RED}]
    assert read_with_palettes(tmp_path, palettes).palette == palettes[-1]


def test_colour_with_two_indices_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"1\.png gives the colour \(255, 0, 0\) the index 1, but 0\.png .* index 0"):
        read_with_palettes(tmp_path, [{0: RED, 1: GREEN}, {0: GREEN, 1: RED}])


def test_index_with_two_colours_is_refused(tmp_path):
    blank = read_labels(write_slices(tmp_path, ["1.png", "2.png"]) / "1.png")
    with pytest.raises(ValueError, match="do not mean the same"):
        read_stack(tmp_path, lambda path: replace(blank, palette={0: RED if path.stem == "1" else GREEN}))


def test_size_is_checked_after_one_slice(tmp_path, monkeypatch):
    write_slices(tmp_path, ["1.png", "2.png", "3.png"])
    (tmp_path / "2.png").write_bytes(b"")
    monkeypatch.setattr(guards, "MAX_VOXELS", 100)
    with pytest.raises(ValueError, match="claims 144 voxels"):
        read_image(tmp_path)


@pytest.mark.filterwarnings("ignore:.*no reliable distance")
def test_real_slices_numbered_in_hundreds(real_data):
    folder = real_data / "sandstone/images"
    expected = np.stack([tifffile.imread(path) for path in sorted(folder.glob("*.tif"))])
    np.testing.assert_array_equal(read_image(folder).data[0], expected)
