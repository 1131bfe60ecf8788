"""An opened image against the same file read whole and, where the file is made here, against what was put in it."""

import math
import pickle
import shutil
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import h5py
import numpy as np
import PIL.Image
import psutil
import pytest
import SimpleITK
import tifffile
import zarr
from zarr.codecs import BloscCodec, BytesCodec, ShardingCodec

from densefield.images import guards
from densefield.images.files import open_image, read_file, read_image
from densefield.images.formats import flat
from densefield.images.labels import open_labels, read_labels
from densefield.images.lazy import whole
from densefield.images.windows import split

SHAPE = (6, 40, 50)
ONES = (1, 1, 1)


def noise(*shape, dtype="uint16"):
    return np.random.default_rng(0).integers(0, 250, shape).astype(dtype)


VOLUME = noise(*SHAPE)


def tiff(path, data=VOLUME, **options):
    tifffile.imwrite(path, data, **options)


def tiff_pages(path, **options):
    for page in VOLUME:
        tifffile.imwrite(path, page, append=True, **options)


def pyramid(path):
    with tifffile.TiffWriter(path, ome=True) as writer:
        writer.write(VOLUME, subifds=1, tile=(16, 16), metadata={"axes": "ZYX"})
        writer.write(VOLUME[:, ::2, ::2], subfiletype=1, tile=(16, 16))


def sparse_tiles(path):
    tiles = (None if index % 2 else noise(16, 16) for index in range(12))
    tifffile.imwrite(path, tiles, shape=(40, 50), dtype="uint16", tile=(16, 16), compression="zlib")


def strips_out_of_order(path):
    tiff(path, VOLUME[0], rowsperstrip=8, metadata=None)
    with tifffile.TiffFile(path, mode="r+") as file:
        tag = file.pages.first.tags["StripOffsets"]
        tag.overwrite(tag.value[::-1])


def wrong_lengths(path):
    tiff_pages(path, metadata=None)
    with tifffile.TiffFile(path, mode="r+") as file:
        for page in file.pages:
            page.tags["StripByteCounts"].overwrite(100)


def hdf5(path, data=VOLUME, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("raw", data=data, **options).attrs["element_size_um"] = [2, 0.5, 0.25]


def virtual(path):
    hdf5(path.with_name("source.h5"), chunks=(2, 8, 16))
    layout = h5py.VirtualLayout(SHAPE, VOLUME.dtype)
    layout[:] = h5py.VirtualSource("source.h5", "raw", SHAPE)
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("raw", layout)


def plain_zarr(path, **options):
    zarr.create_array(path, data=VOLUME, **{"chunks": (2, 8, 16)} | options)


def ome_zarr(path, zarr_format):
    level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [1, 1, 3, 2, 1]}]}
    ome = {"multiscales": [{"axes": [{"name": name} for name in "tczyx"], "datasets": [level]}]}
    group = zarr.create_group(path, zarr_format=zarr_format, attributes=ome if zarr_format == 2 else {"ome": ome})
    group.create_array("0", data=noise(1, 2, *SHAPE), chunks=(1, 1, 4, 16, 64))


def index_first(path):
    shards = ShardingCodec(chunk_shape=(2, 8, 16), codecs=[BytesCodec(), BloscCodec()], index_location="start")
    plain_zarr(path, chunks=(2, 16, 32), serializer=shards, compressors=None)


def slices(path, suffix, **options):
    path.mkdir()
    for index, pixels in enumerate(VOLUME):
        name = path / f"slice_{index + 8}{suffix}"
        tiff(name, pixels, **options) if suffix == ".tif" else PIL.Image.fromarray(pixels).save(name)


def npy(path, data=VOLUME):
    np.save(path, data)


ZLIB = {"compression": "zlib", "rowsperstrip": 7}
IMAGEJ = {"imagej": True, "resolution": (4, 2), "metadata": {"axes": "ZCYX", "unit": "um", "spacing": 3}}
BYTES = partial(noise, dtype="uint8")
PLANAR = {"photometric": "rgb", "planarconfig": "separate", "metadata": None}
# How each is made, its block, and any --axes.
FILES = {
    "plain.npy": (npy, ONES),
    "fortran.npy": (partial(npy, data=np.asfortranarray(VOLUME.astype(">f4"))), ONES),
    "turned.npy": (partial(npy, data=noise(1, 50, 2, 40, 6) > 99), ONES, "XCYZ"),
    "flat.h5": (hdf5, ONES),
    "chunks.h5": (partial(hdf5, data=noise(50, 40, 6, 2), chunks=(16, 8, 2, 1), compression=1), (2, 8, 16), "XYZC"),
    "virtual.h5": (virtual, (2, 8, 16)),
    "blosc.zarr": (partial(plain_zarr, zarr_format=2, compressors={"id": "blosc"}), (2, 8, 16)),
    "shards.zarr": (partial(plain_zarr, shards=(4, 16, 32), compressors=BloscCodec()), (2, 8, 16)),
    "index_first.zarr": (index_first, (2, 8, 16)),
    "v4.ome.zarr": (partial(ome_zarr, zarr_format=2), (4, 16, 50)),
    "v5.ome.zarr": (partial(ome_zarr, zarr_format=3), (4, 16, 50)),
    "flat.tif": (partial(tiff, byteorder=">"), ONES),
    "turned.tif": (partial(tiff, **ZLIB), (50, 7, 1), "XYZ"),
    "pages.tif": (partial(tiff_pages, metadata=None, rowsperstrip=3, byteorder=">"), ONES),
    "series.tif": (partial(tiff_pages, **ZLIB), (1, 7, 50)),
    "shuffled.tif": (strips_out_of_order, (1, 1)),
    "lengths.tif": (wrong_lengths, ONES),
    "big.tif": (partial(tiff, bigtiff=True, byteorder=">", compression="lzw", predictor=True), (1, 40, 50)),
    "imagej.tif": (partial(tiff, data=noise(6, 2, 40, 50), **IMAGEJ, **ZLIB), (1, 7, 50)),
    "one_directory.tif": (partial(tiff, data=noise(6, 2, 40, 50), truncate=True, **IMAGEJ), ONES),
    "channels.ome.tif": (partial(tiff, data=noise(2, *SHAPE), metadata={"axes": "CZYX"}, **ZLIB), (1, 7, 50)),
    "pyramid.ome.tif": (pyramid, (1, 16, 16)),
    "cubes.tif": (partial(tiff, tile=(4, 16, 32), volumetric=True, compression="zstd"), (4, 16, 32)),
    "sparse.tif": (sparse_tiles, (16, 16)),
    "bits.tif": (partial(tiff, data=VOLUME > 99, rowsperstrip=7), (1, 7, 50)),
    "rgba.tif": (partial(tiff, data=BYTES(*SHAPE, 4), photometric="rgb", **ZLIB), (1, 7, 50)),
    "planes.tif": (partial(tiff, data=BYTES(3, 40, 50), tile=(16, 32), **PLANAR), (16, 32)),
    "jpeg.tif": (partial(tiff, data=BYTES(40, 50, 3), compression="jpeg", tile=(16, 32)), (16, 32)),
    "tables.tif": (lambda path: PIL.Image.fromarray(BYTES(40, 50, 3)).save(path, compression="jpeg"), (40, 50)),
    "inks.tif": (partial(tiff, data=BYTES(40, 50, 4), photometric="separated"), (1, 1)),
    "palette.tif": (partial(tiff, data=BYTES(40, 50), colormap=noise(3, 256) * 257, **ZLIB), (7, 50)),
    "tiffs": (partial(slices, suffix=".tif", **ZLIB), (1, 7, 50)),
    "photos": (partial(slices, suffix=".png"), (1, 40, 50)),
}


def make(folder, name):
    FILES[name][0](folder / name)
    return folder / name


def random_windows(shape, count):
    generator = np.random.default_rng(1)
    ends = ([np.sort(generator.choice(size + 1, 2, replace=False)).tolist() for size in shape] for _ in range(count))
    return [tuple(slice(*pair) for pair in pairs) for pairs in ends]


def assert_opened_as_read(opened, image):
    np.testing.assert_array_equal(opened.read().data, image.data, strict=True)
    assert (opened.grid.data.shape, opened.grid.data.dtype) == (image.data.shape, image.data.dtype)
    assert (opened.voxels.shape, any(opened.grid.data.strides)) == (image.data.shape, False)
    np.testing.assert_array_equal(opened.grid.affine, image.affine)
    for name in ("spacing", "unit", "header", "channel_names", "palette"):
        assert getattr(opened.grid, name) == getattr(image, name)
    pickled, windows = pickle.dumps(opened.voxels), random_windows(image.data.shape[1:], 6)
    with ThreadPoolExecutor(3) as threads:
        for voxels in (opened.voxels, pickle.loads(pickled)):
            for window, part in zip(windows, threads.map(voxels.read, windows), strict=True):
                np.testing.assert_array_equal(part, image.data[:, *window], strict=True)
                assert (part.flags.c_contiguous, part.flags.writeable) == (True, True)


@pytest.mark.parametrize("name", FILES)
def test_any_window_is_that_part_of_the_whole(tmp_path, name):
    path, (_, block, *axes) = make(tmp_path, name), FILES[name]
    for as_labels in (False, True) if name == "palette.tif" else (False,):
        options = {"as_labels": as_labels, "axes": next(iter(axes), None)}
        opened = open_image(path, **options)
        assert_opened_as_read(opened, read_file(path, **options))
        assert opened.voxels.block == block
    assert not [file for file in psutil.Process().open_files() if str(tmp_path) in file.path]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_real_files_open_as_they_read(real_data):
    paths = [
        path for kind in ("tiff", "zarr", "hdf5", "made-here") for path in (real_data / "formats" / kind).iterdir()
    ]
    for path in paths:
        if path.name != "shapes_multi_size.tif":
            assert_opened_as_read(open_image(path), read_image(path))


READ_ELSEWHERE = """
import os, pickle, sys
os.chdir(os.sep)
sys.modules["zarr"] = None
for voxels, window, expected in pickle.load(sys.stdin.buffer):
    assert (voxels.read(window) == expected).all()
"""


def test_another_process_reads_from_another_folder_and_without_zarr(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    window = (slice(1, 4), slice(5, 30), slice(9, 44))
    paths = [make(tmp_path, name).relative_to(tmp_path) for name in ("plain.npy", "virtual.h5", "series.tif", "tiffs")]
    tasks = pickle.dumps([(open_image(path).voxels, window, VOLUME[window]) for path in paths])
    child = subprocess.run(
        [sys.executable, "-B", "-W", "error", "-c", READ_ELSEWHERE], input=tasks, capture_output=True
    )
    assert (child.returncode, child.stderr) == (0, b"")


@pytest.mark.parametrize(("gap", "span"), [(0, 2**22), (60, 300), (10**6, 300), (10**6, 8), (10**6, 5000)])
def test_rows_are_read_alike_apart_and_together(tmp_path, monkeypatch, gap, span):
    monkeypatch.setattr(flat, "_SMALL_GAP", gap)
    monkeypatch.setattr(flat, "_LONGEST_SPAN", span)
    voxels = open_image(make(tmp_path, "plain.npy")).voxels
    for window in random_windows(SHAPE, 20):
        np.testing.assert_array_equal(voxels.read(window)[0], VOLUME[window])


HUGE = (3000, 4000, 5000)


def huge_hdf5(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("raw", HUGE, "u1", chunks=(32, 32, 32))


HUGE_FILES = {
    "a.npy": lambda path: np.lib.format.open_memmap(path, "w+", "u1", HUGE),
    "a.h5": huge_hdf5,
    "a.zarr": lambda path: zarr.create_array(path, shape=HUGE, dtype="u1", chunks=(32, 32, 32)),
    "a.tif": partial(tiff, data=None, shape=HUGE, dtype="u1", imagej=True, truncate=True, metadata={"axes": "ZYX"}),
    "picture.tif": partial(tiff, data=None, shape=(10**5, 10**5), dtype="u1", bigtiff=True),
}


def bytes_read():
    return psutil.Process().io_counters().read_chars


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files, and a count of the bytes read")
@pytest.mark.parametrize("name", HUGE_FILES)
def test_a_window_of_a_huge_file_costs_almost_nothing_and_the_whole_is_refused(allocating_under, tmp_path, name):
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        HUGE_FILES[name](tmp_path / name)
    before = bytes_read()
    with allocating_under(2**22):
        image = open_image(tmp_path / name)
        part = image.voxels.read(tuple(slice(size - 10, size) for size in image.voxels.shape[1:]))
    assert bytes_read() - before < 2**22
    assert (part.shape[-2:], part.any()) == ((10, 10), False)
    assert math.prod(image.grid.data.shape) >= 10**10
    with pytest.raises(ValueError, match="over the limit of 2,147,483,648"):
        image.read()
    (shutil.rmtree if name == "a.zarr" else type(tmp_path).unlink)(tmp_path / name)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a count of the bytes read")
def test_an_unpickled_stack_reads_neither_other_pages_nor_other_strips(tmp_path):
    stack = noise(400, 64, 8)
    tiff(tmp_path / "a.tif", stack, compression="zlib", rowsperstrip=1)
    pickled = pickle.dumps(open_image(tmp_path / "a.tif").voxels)
    pickle.loads(pickled).read(whole((1, 1, 8)))
    window, before = (slice(398, 399), slice(60, 62), slice(0, 8)), bytes_read()
    np.testing.assert_array_equal(pickle.loads(pickled).read(window)[0], stack[window])
    assert max(bytes_read() - before, len(pickled)) < 4000


def test_only_nonsense_and_blocks_that_cannot_be_decoded_are_refused_on_opening(tmp_path, monkeypatch):
    zarr.create_array(tmp_path / "a.zarr", shape=(10**5,) * 3, dtype="u1", chunks=(64,) * 3)
    with pytest.raises(ValueError, match="over the limit of 4,398,046,511,104"):
        open_image(tmp_path / "a.zarr")
    monkeypatch.setattr(guards, "MAX_VOXELS", 1000)
    assert open_image(make(tmp_path, "series.tif"))
    with pytest.raises(ValueError, match=r"big\.tif is stored in pieces of 2,000 voxels"):
        open_image(make(tmp_path, "big.tif"))


def test_what_cannot_be_read_in_parts_is_left_to_the_whole_reader(tmp_path):
    PIL.Image.fromarray(VOLUME[0]).save(tmp_path / "a.png")
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(VOLUME), tmp_path / "a.nii")
    for compression in ("zlib", "lzw"):
        tiff(tmp_path / "a.tif", VOLUME[0], append=True, compression=compression)
    assert [open_image(tmp_path / name) for name in ("a.png", "a.nii", "a.tif")] == [None] * 3
    assert read_image(tmp_path / "a.tif").data.shape == (1, 2, 40, 50)


@pytest.mark.parametrize("name", ["plain.npy", "flat.h5", "flat.tif", "series.tif", "one_directory.tif"])
def test_a_file_that_is_cut_short_is_refused_before_or_after_opening(tmp_path, name):
    opened = open_image(path := make(tmp_path, name))
    path.write_bytes(path.read_bytes()[:-3000])
    for attempt in (opened.read, partial(open_image, path)):
        with pytest.raises(ValueError, match=f"{name} is truncated or damaged"):
            attempt()


@pytest.mark.parametrize("kept", [0, 0.9])
@pytest.mark.parametrize("name", ["blosc.zarr", "shards.zarr", "index_first.zarr"])
def test_a_cut_chunk_fails_only_the_windows_that_need_it(tmp_path, name, kept):
    path = make(tmp_path, name)
    chunk = path / ("0.0.0" if name == "blosc.zarr" else "c/0/0/0")
    chunk.write_bytes(chunk.read_bytes()[: int(kept * chunk.stat().st_size)])
    image, far = open_image(path), (slice(4, 6), slice(0, 40), slice(0, 50))
    np.testing.assert_array_equal(image.voxels.read(far)[0], VOLUME[far])
    for window in (whole(SHAPE), whole((2, 16, 31))):
        with pytest.raises(ValueError, match=f"{name} is truncated"):
            pickle.loads(pickle.dumps(image.voxels)).read(window)


def test_a_damaged_strip_is_reported_when_it_is_read(tmp_path):
    with tifffile.TiffFile(path := make(tmp_path, "series.tif")) as file:
        offset = file.pages[3].dataoffsets[1]
    with path.open("rb+") as stream:
        stream.seek(offset + 20)
        stream.write(bytes(40))
    image = open_image(path)
    np.testing.assert_array_equal(image.voxels.read(whole((6, 7, 50)))[0], VOLUME[:, :7])
    with pytest.raises(ValueError, match=r"series\.tif is truncated or damaged"):
        image.read()


@pytest.mark.parametrize(
    ("name", "lost"), [("blosc.zarr", "blosc.zarr"), ("virtual.h5", "source.h5"), ("tiffs", "tiffs/slice_9.tif")]
)
def test_voxels_that_vanish_do_not_become_zeros(tmp_path, name, lost):
    image = open_image(make(tmp_path, name))
    (tmp_path / lost).rename(tmp_path / "elsewhere")
    with pytest.raises(ValueError, match=f"{name}.* is truncated or damaged"):
        image.read()


@pytest.mark.parametrize(("name", "odd"), [("tiffs", "slice_11.tif"), ("photos", "slice_11.png")])
def test_an_odd_slice_is_refused_on_opening(tmp_path, name, odd):
    PIL.Image.fromarray(VOLUME[0, 1:]).save(make(tmp_path, name) / odd)
    with pytest.raises(ValueError, match=f"{odd} has 50×39 pixels"):
        open_image(tmp_path / name)


def test_the_palettes_of_slices_are_merged_or_refused_as_in_reading(tmp_path):
    def save(index, palette):
        picture = PIL.Image.fromarray(np.full((4, 5), index, np.uint8))
        picture.putpalette(palette)
        picture.save(tmp_path / f"{index}.png")

    save(0, [9, 9, 9, 0, 0, 0])
    save(1, [9, 9, 9, 255, 0, 0])
    assert open_labels(tmp_path).grid.palette == read_labels(tmp_path).palette == {0: (9, 9, 9), 1: (255, 0, 0)}
    save(1, [255, 0, 0, 9, 9, 9])
    with pytest.raises(ValueError, match="do not mean the same"):
        open_labels(tmp_path)


def bands(*values, dtype="float32"):
    return np.repeat(np.array(values, dtype), 8, axis=0)[:, None].repeat(9, axis=1)


@pytest.mark.parametrize(
    "stored",
    [
        bands(0, 3, 300, dtype="uint16"),
        bands((0, 0, 0), (7, 7, 7), (255, 0, 0), dtype="uint8"),
        bands(0, 0.5, 2.0001),
        # Alone in a window, 254/255 would be rounded to 1, and 0.004 would be a fraction.
        bands(0, 254 / 255, 1),
        bands(0, 0.004, 200),
    ],
)
def test_a_label_has_the_same_code_in_every_window(tmp_path, stored):
    tiff(path := tmp_path / "a.tif", stored)
    labels, expected = open_labels(path), read_labels(path).data
    assert (labels.grid.data.shape, labels.grid.channel_names) == ((1, 24, 9), ())
    for window in split(whole((24, 9)), (8, 9)):
        part = pickle.loads(pickle.dumps(labels.voxels)).read(window)
        np.testing.assert_array_equal(part, expected[:, *window])
        assert np.can_cast(part.dtype, labels.grid.data.dtype)


def test_what_is_no_label_map_is_refused(tmp_path):
    with pytest.raises(ValueError, match="has 2 channels"):
        read_labels(make(tmp_path, "imagej.tif"))
    with pytest.raises(ValueError, match="JPEG changes label values"):
        open_labels(make(tmp_path, "jpeg.tif"))
    npy(tmp_path / "a.npy", bands(0, 0.5))
    with pytest.raises(ValueError, match=r"fractions such as 0\.5"):
        open_labels(tmp_path / "a.npy", fractions=False).read()
