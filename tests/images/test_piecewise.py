import math
import signal
import subprocess
import sys
from dataclasses import dataclass, field, replace

import h5py
import numpy as np
import PIL.Image
import pytest
import SimpleITK
import tifffile
import zarr

from densefield.images.files import open_image, read_file, read_image, write_image
from densefield.images.formats import hdf5_shield, pieces
from densefield.images.formats.tiff import writing
from densefield.images.image import RGB, UnorientedHeader, unoriented_grid, unoriented_image
from densefield.images.lazy import LazyImage, lazy_of
from densefield.images.piecewise import check_lazy_output, write_lazy
from densefield.images.windows import sizes_of

NAMES = ["a.tif", "a.ome.tif", "a.h5", "a.npy", "a.zarr"]
OTHER_READERS = {
    ".tif": tifffile.imread,
    ".npy": np.load,
    ".zarr": lambda path: zarr.open_array(path, path="0")[...],
}


def image_of(*shape, dtype="uint8", header=None, **options):
    data = np.random.default_rng(0).integers(0, 120, shape).astype(dtype)
    spacing = (0.002, 0.0005, 0.00025)[4 - len(shape) :]
    return unoriented_image(data, header or UnorientedHeader(), spacing=spacing, unit="mm", **options)


IMAGES = {
    "labels": replace(image_of(1, 9, 37, 41), palette={1: (255, 0, 10)}),
    "wide": image_of(1, 35, 300, dtype="int32"),
    "colour": image_of(3, 5, 37, 41, header=UnorientedHeader(layout="ZYXC"), channel_names=RGB),
    "probabilities": image_of(3, 5, 20, 41, dtype="float32"),
    "flat probabilities": image_of(4, 37, 41, dtype="float32"),
    "turned": image_of(2, 17, 20, 9, dtype="int16", header=UnorientedHeader(layout="tXYCZ", tiff_order="XYZ")),
}


@dataclass
class Watched:
    """Stands for the voxels of `data`, and fails at read number `fails_at`."""

    data: np.ndarray
    fails_at: int = -1
    sizes: list[int] = field(default_factory=list)

    @property
    def shape(self):
        return self.data.shape

    def read(self, window):
        if len(self.sizes) == self.fails_at:
            raise KeyboardInterrupt
        self.sizes.append(math.prod(sizes_of(window)))
        return self.data[:, *window].copy()


@pytest.fixture
def scratch(tmp_path):
    (tmp_path / "scratch").mkdir()
    return tmp_path / "scratch"


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 8192)
    monkeypatch.setattr(writing, "_STRIP_BYTES", 300)
    monkeypatch.setattr(writing, "_SPOOLED_IN_MEMORY", 1000)


def stored(path):
    if path.suffix != ".h5":
        return OTHER_READERS[path.suffix](path)
    with h5py.File(path) as file:
        return file["data"][...]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("kind", IMAGES)
def test_many_pieces_give_what_one_does(tmp_path, scratch, request, name, kind):
    image, path, twin = IMAGES[kind], tmp_path / name, tmp_path / f"whole_{name}"
    write_image(twin, image)
    write_image(path, replace(image, data=image.data // 2))
    request.getfixturevalue("small_pieces")
    source, steps = Watched(image.data), []
    write_lazy(path, LazyImage(lazy_of(image).grid, source), scratch=scratch, advance=steps.append)
    assert (steps, sum(steps)) == (source.sizes, image.data[0].size)
    assert max(steps) * len(image.data) * image.data.itemsize <= 8192 < image.data.nbytes
    assert not any(scratch.iterdir())

    np.testing.assert_array_equal(stored(path), stored(twin), strict=True)
    axes = {"colour": "ZYXC", "turned": "XYCZ"}.get(kind, "CZYX" if image.data.ndim == 4 else "CYX")
    result, expected = (read_file(one, as_labels=True, axes=axes) for one in (path, twin))
    np.testing.assert_array_equal(result.data, image.data, strict=True)
    np.testing.assert_array_equal(open_image(path, as_labels=True, axes=axes).read().data, image.data)
    for attribute in ("spacing", "unit", "header", "channel_names", "palette"):
        assert getattr(result, attribute) == getattr(expected, attribute)


@pytest.mark.parametrize(("kind", "is_tiled"), [("labels", False), ("wide", True), ("colour", False)])
@pytest.mark.parametrize("is_big", [False, True])
@pytest.mark.usefixtures("small_pieces")
def test_libtiff_reads_strips_tiles_and_bigtiff(tmp_path, scratch, monkeypatch, kind, is_tiled, is_big):
    monkeypatch.setattr(writing, "_BIGTIFF_BYTES", 0 if is_big else 2**32)
    image = replace(IMAGES[kind], palette={})
    write_lazy(path := tmp_path / "a.tif", lazy_of(image), scratch=scratch)
    with tifffile.TiffFile(path) as file:
        assert (file.pages.first.is_tiled, file.is_bigtiff) == (is_tiled, is_big)
    expected = np.moveaxis(image.data, 0, -1).squeeze()
    with PIL.Image.open(path) as picture:
        np.testing.assert_array_equal(picture, expected[0] if image.data.ndim == 4 else expected)
    if not is_tiled:
        np.testing.assert_array_equal(SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(path)), expected)


@pytest.mark.parametrize("name", NAMES)
def test_memory_does_not_grow_with_the_image(allocating_under, tmp_path, scratch, monkeypatch, name):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 2**21)
    grid = unoriented_grid((1, 128, 512, 512), np.dtype("uint8"), UnorientedHeader())
    with allocating_under(grid.data.nbytes / 2):
        write_lazy(tmp_path / name, LazyImage(grid, Watched(grid.data)), scratch=scratch)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.usefixtures("small_pieces")
def test_an_output_is_built_in_scratch_and_an_interruption_keeps_the_old_one(tmp_path, scratch, name):
    image, seen = image_of(1, 9, 50, 60), []
    write_image(path := tmp_path / name, image)

    def look(_):
        seen.append((sorted(tmp_path.iterdir()), any(scratch.iterdir())))

    with pytest.raises(KeyboardInterrupt):
        write_lazy(path, LazyImage(lazy_of(image).grid, Watched(image.data + 1, 2)), scratch=scratch, advance=look)
    assert seen == [([path, scratch], True)] * 2
    np.testing.assert_array_equal(read_image(path).data, image.data)


def test_ctrl_c_waits_until_hdf5_has_finished_its_write(tmp_path, scratch, monkeypatch):
    write, begun, ended = hdf5_shield._UnfailingFile.write, [], []

    def interrupted(stream, content):
        begun.append(len(content))
        signal.raise_signal(signal.SIGINT)
        ended.append(write(stream, content))
        return ended[-1]

    monkeypatch.setattr(hdf5_shield._UnfailingFile, "write", interrupted)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            write_lazy(tmp_path / "a.h5", lazy_of(IMAGES["labels"]), scratch=scratch)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, handler)
    assert begun == ended != []
    assert list(tmp_path.rglob("*")) == [scratch]


FILL_THE_DISK = """
import resource, sys
from pathlib import Path
import numpy as np
from densefield.images.image import Image
from densefield.images.formats import pieces
from densefield.images.lazy import lazy_of
from densefield.images.piecewise import write_lazy

pieces.PIECE_BYTES = 2**15
image = lazy_of(Image(np.random.default_rng(0).random((1, 40, 40, 40), "f"), None, None, np.eye(4)))
for path in Path(sys.argv[1]).glob("a.*"):
    for room in (0, 90, 900, 9000) if path.suffix == ".zarr" else (0, 90, 900, 9000, 90_000, 200_000):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
        try:
            write_lazy(path, image, scratch=path.with_name("scratch"))
        except OSError as error:
            if str(error).startswith(f"cannot write {path}: ") and "Free some space" in str(error):
                continue
        sys.exit(f"{path} was written into {room} bytes, or not named")
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_a_disk_that_fills_at_any_point_is_an_error_that_leaves_the_old_file(tmp_path, scratch):
    image = IMAGES["labels"]
    for name in NAMES:
        write_image(tmp_path / name, image)
    child = subprocess.run([sys.executable, "-B", "-c", FILL_THE_DISK, tmp_path], capture_output=True, text=True)
    assert (child.returncode, child.stderr) == (0, "")
    assert not any(scratch.iterdir())
    for name in NAMES:
        np.testing.assert_array_equal(stored(tmp_path / name), image.data[0])


def test_other_formats_are_written_whole(tmp_path, scratch):
    image, steps = IMAGES["labels"], []
    write_lazy(tmp_path / "a.nii.gz", lazy_of(image), scratch=scratch, advance=steps.append)
    np.testing.assert_array_equal(read_image(tmp_path / "a.nii.gz").data, image.data)
    assert steps == [image.data.size]


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "message"),
    [
        ("a.nii.gz", (1, 2000, 2000, 2000), "uint8", "must be written whole.*--format zarr"),
        ("a.png", (1, 10**5, 10**5), "uint8", "must be written whole"),
        ("a.png", (1, 5, 6, 7), "uint8", "PNG holds 2D images"),
        ("a.png", (1, 6, 7), "float32", "PNG holds integers"),
        ("a.jpg", (1, 6, 7), "uint8", "JPEG changes"),
        ("a.mrc", (2, 5, 6, 7), "float32", "MRC holds one"),
        ("a.npy", (3, 6, 7), "uint8", "in colour"),
        ("a.zarr", (1, 6, 7), "uint8", "needs zarr"),
        ("a.xyz", (1, 6, 7), "uint8", "not in a supported format"),
        ("absent/a.h5", (1, 6, 7), "uint8", "there is no folder"),
        ("folder.tif", (1, 6, 7), "uint8", "it is a folder"),
    ],
)
def test_an_output_that_would_fail_is_refused_from_its_grid(tmp_path, monkeypatch, name, shape, dtype, message):
    monkeypatch.setitem(sys.modules, "zarr", None)
    (tmp_path / "folder.tif").mkdir()
    grid = unoriented_grid(shape, np.dtype(dtype), UnorientedHeader(), channel_names=RGB if shape[0] == 3 else ())
    check_lazy_output(tmp_path / "fine.h5", grid)
    with pytest.raises((ValueError, OSError), match=message):
        check_lazy_output(tmp_path / name, grid)
