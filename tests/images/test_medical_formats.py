"""What NIfTI, its pairs, NRRD and MetaImage must all do, with SimpleITK as the second opinion."""

import errno
import subprocess
import sys
from dataclasses import replace
from itertools import permutations, product

import numpy as np
import pytest
import SimpleITK

from densefield.images import guards
from densefield.images.files import read_file, read_image, source_files, write_image, written_files
from densefield.images.image import RGB, Image
from densefield.images.orientation import align, canonical

TEXT_HEADED = [".nrrd", ".nhdr", ".mha", ".mhd"]
SUFFIXES = [".nii", ".hdr", *TEXT_HEADED]
AFFINE = np.array([[0, 1.2, -0.72, 10], [0, 1.6, 0.54, 20], [3, 0, 0, 30], [0, 0, 0, 1]])


def noise(shape=(1, 3, 4, 5), dtype=np.int16):
    data = np.random.default_rng(0).integers(0, 100, shape).astype(dtype)
    return Image(data, (3, 2, 0.9)[1 - len(shape) :], "mm", AFFINE[:, -len(shape) :])


def geometry(other):
    return [*other.GetSize(), *other.GetSpacing(), *other.GetOrigin(), *other.GetDirection()]


@pytest.mark.parametrize("suffix", [*SUFFIXES, ".seg.nrrd", ".img.gz"])
@pytest.mark.parametrize("dtype", [bool, "i1", "u1", ">i2", "u2", "u4", "i8", "u8", "f2", "f4", "f8", np.longdouble])
def test_any_image_survives_a_round_trip(tmp_path, suffix, dtype):
    for shape in [(1, 3, 4, 5), (2, 3, 4, 5), (1, 4, 5), (4, 4, 5), (1, 3, 1, 5)]:
        image = noise(shape, dtype)
        write_image(tmp_path / f"a{suffix}", image, overwrite=True)
        result = read_image(tmp_path / f"a{suffix}")
        np.testing.assert_array_equal(result.data, image.data)
        np.testing.assert_allclose(result.affine, image.affine, rtol=1e-6)
        assert (result.spacing, result.unit) == (pytest.approx(image.spacing), "mm")


@pytest.mark.parametrize("suffix", TEXT_HEADED)
@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize(
    ("stored", "is_vector", "read"),
    [
        ((4, 5), False, (1, 4, 5)),
        ((1, 4, 5), False, (1, 4, 5)),
        ((3, 4, 5), False, (1, 3, 4, 5)),
        ((4, 5, 2), True, (2, 4, 5)),
        ((3, 4, 5, 2), True, (2, 3, 4, 5)),
    ],
)
def test_an_output_overlays_what_itk_wrote(tmp_path, suffix, compress, stored, is_vector, read):
    voxels = np.arange(np.prod(stored), dtype=np.float32).reshape(stored)
    source = SimpleITK.GetImageFromArray(voxels, isVector=is_vector)
    axes = source.GetDimension()
    source.SetSpacing((0.9, 2, 3)[:axes])
    source.SetOrigin((10, 20, 30)[:axes])
    source.SetDirection(np.array([[0.8, -0.6, 0], [0.6, 0.8, 0], [0, 0, -1]])[:axes, :axes].ravel())
    SimpleITK.WriteImage(source, tmp_path / f"in{suffix}", useCompression=compress)
    image = read_image(tmp_path / f"in{suffix}")
    np.testing.assert_array_equal(image.data, (np.moveaxis(voxels, -1, 0) if is_vector else voxels).reshape(read))
    assert image.spacing == (3, 2, 0.9)[1 - len(read) :]
    write_image(tmp_path / f"out{suffix}", align(canonical(image), like=image))
    output = SimpleITK.ReadImage(tmp_path / f"out{suffix}")
    np.testing.assert_array_equal(SimpleITK.GetArrayFromImage(output), voxels)
    assert geometry(output) == pytest.approx(geometry(source))


@pytest.mark.parametrize("suffix", [".nrrd", ".mha", ".h5"])
def test_a_series_of_volumes_becomes_channels(tmp_path, suffix):
    voxels = noise((2, 3, 4, 5)).data
    source = SimpleITK.GetImageFromArray(voxels, isVector=False)
    source.SetSpacing((0.9, 2, 3, 7))
    SimpleITK.WriteImage(source, tmp_path / f"a{suffix}")
    image = read_image(tmp_path / f"a{suffix}")
    np.testing.assert_array_equal(image.data, voxels)
    assert image.spacing == (3, 2, 0.9)


def test_one_anatomy_is_the_same_in_every_format_order_and_direction(tmp_path):
    upright = noise()
    upright = replace(upright, affine=np.array([[0, 0, 0.9, 10], [0, 2, 0, 20], [3, 0, 0, 30], [0, 0, 0, 1]]))
    write_image(tmp_path / "upright.nii", upright)
    anatomy, previous = SimpleITK.ReadImage(tmp_path / "upright.nii"), upright
    codes = ["".join(code) for order in permutations(["RL", "AP", "SI"]) for code in product(*order)]
    assert len(codes) == 48
    for code, suffix in product(codes, [".nii", ".nrrd", ".mha"]):
        SimpleITK.WriteImage(SimpleITK.DICOMOrient(anatomy, code), tmp_path / f"a{suffix}")
        image = read_image(tmp_path / f"a{suffix}")
        np.testing.assert_array_equal(canonical(image).data, upright.data)
        np.testing.assert_array_equal(align(image, like=previous).data, previous.data)
        previous = image


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("shape", [(3, 2, 4, 5), (3, 4, 5)])
def test_a_colour_mask_stays_colour(tmp_path, suffix, shape):
    mask = replace(noise(shape, np.uint8), channel_names=RGB)
    write_image(tmp_path / f"a{suffix}", mask)
    result = read_file(tmp_path / f"a{suffix}", as_labels=True)
    assert result.channel_names == RGB
    np.testing.assert_array_equal(result.data, mask.data)
    other = SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(tmp_path / f"a{suffix}"))
    np.testing.assert_array_equal(other.squeeze(), np.moveaxis(mask.data, 0, -1))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_tiffs_result_lies_where_itk_puts_the_tiff(tmp_path, suffix):
    write_image(tmp_path / "a.tif", noise())
    tiff = read_image(tmp_path / "a.tif")
    write_image(tmp_path / f"a{suffix}", tiff)
    output = SimpleITK.ReadImage(tmp_path / f"a{suffix}")
    assert geometry(output) == pytest.approx([5, 4, 3, 0.9, 2, 3, 0, 0, 0, *np.eye(3).flat])
    np.testing.assert_array_equal(align(read_image(tmp_path / f"a{suffix}"), like=tiff).data, tiff.data)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("shape", [(1, 3, 4, 5), (1, 4, 5)])
def test_a_mask_that_itk_saved_with_no_geometry_matches_a_tiff(tmp_path, suffix, shape):
    voxels = noise(shape).data
    write_image(tmp_path / "a.tif", Image(voxels, None, None, AFFINE[:, -len(shape) :]))
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(voxels[0]), tmp_path / f"a{suffix}")
    np.testing.assert_array_equal(
        align(read_image(tmp_path / f"a{suffix}"), read_image(tmp_path / "a.tif")).data, voxels
    )


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("shape", [(3, 2, 4, 5), (3, 4, 5)])
def test_itks_vectors_of_three_bytes_are_colour(tmp_path, suffix, shape):
    for dtype, names in ((np.uint8, RGB), (np.float32, ())):
        voxels = noise(shape, dtype).data
        vectors = SimpleITK.GetImageFromArray(np.moveaxis(voxels, 0, -1), isVector=True)
        SimpleITK.WriteImage(vectors, tmp_path / f"a{suffix}")
        image = read_image(tmp_path / f"a{suffix}")
        np.testing.assert_array_equal(image.data, voxels)
        assert image.channel_names == names


@pytest.mark.parametrize("suffix", [".hdr", *TEXT_HEADED])
@pytest.mark.parametrize("stem", ["a b.1", "脑 é", "50% d", "LIST1", "LOCAL", " a"])
def test_any_name_can_be_written_and_read(tmp_path, suffix, stem):
    for folder, name in ((tmp_path / "мозг 1%", stem + suffix), (tmp_path / "upper", stem + suffix.upper())):
        folder.mkdir()
        write_image(folder / name, noise())
        assert set(folder.iterdir()) == set(written_files(folder / name))
        assert written_files(folder / name)[0] == folder / name
        np.testing.assert_array_equal(read_image(folder / name).data, noise().data)
    other = SimpleITK.ReadImage(tmp_path / "мозг 1%" / (stem + suffix))
    np.testing.assert_array_equal(SimpleITK.GetArrayFromImage(other), noise().data[0])


@pytest.mark.parametrize("suffix", [".mhd", ".nhdr"])
def test_the_sources_of_a_renamed_header_are_the_files_that_it_names(tmp_path, suffix):
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(noise().data[0]), tmp_path / f"scan{suffix}")
    header = (tmp_path / f"scan{suffix}").rename(tmp_path / f"ct{suffix}")
    assert source_files(header) == [header, tmp_path / "scan.raw"]
    (tmp_path / "scan.raw").unlink()
    assert source_files(header) == [header]


def test_the_sources_of_a_pair_are_its_other_half_and_its_placement(tmp_path):
    header, voxels, placement = (tmp_path / name for name in ("a.hdr", "a.img", "a.mat"))
    write_image(header, noise())
    assert source_files(voxels) == [voxels, header]
    placement.touch()
    assert source_files(header) == [header, voxels, placement]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_missing_or_damaged_file_is_its_only_source(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    assert source_files(path) == [path]
    path.write_bytes(b"NRRD0004\n" + bytes(range(256)))
    assert source_files(path) == [path]
    write_image(path, noise(), overwrite=True)
    assert source_files(path) == written_files(path)


@pytest.mark.parametrize("suffix", [*SUFFIXES, ".hdr.gz"])
def test_truncated_and_missing_voxels_are_named(tmp_path, capfd, suffix):
    path = tmp_path / f"a{suffix}"
    write_image(path, noise((1, 20, 20, 20)))
    voxels = written_files(path)[-1]
    voxels.write_bytes(voxels.read_bytes()[:-100])
    with pytest.raises(ValueError, match=f"{voxels.name} is truncated"):
        read_image(path)
    if voxels != path:
        voxels.unlink()
        with pytest.raises(ValueError, match=f"{path.name} .*{voxels.name}.* missing"):
            read_image(path)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("suffix", [".nrrd", ".nhdr", ".mha", ".img.gz"])
def test_damage_to_compressed_voxels_is_noticed(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    write_image(path, noise((1, 20, 20, 20)))
    voxels = written_files(path)[-1]
    content = voxels.read_bytes()
    voxels.write_bytes(content[:3000] + bytes(50) + content[3050:])
    with pytest.raises(ValueError, match="damaged"):
        read_image(path)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("content", [b"", b"<html>\n" * 200, bytes(range(256)) * 4], ids=["empty", "text", "binary"])
def test_another_kind_of_file_is_named(tmp_path, suffix, content):
    (tmp_path / f"a{suffix}").write_bytes(content)
    with pytest.raises(ValueError, match=f"a{suffix} .*in another format"):
        read_image(tmp_path / f"a{suffix}")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_claim_of_many_voxels_allocates_nothing(allocating_under, tmp_path, monkeypatch, suffix):
    path = tmp_path / f"a{suffix}"
    write_image(path, noise())
    content = path.read_bytes().replace(b"5 4 3", b"1000 1000 1000")
    path.write_bytes(content.replace(np.int16([5, 4, 3]).tobytes(), np.int16([1000] * 3).tobytes()))
    monkeypatch.setattr(guards, "memory_limit", lambda: 3e9)
    with pytest.raises(ValueError, match=r"needs 4\.0 GB"):
        read_image(path)
    monkeypatch.setattr(guards, "memory_limit", lambda: 1e12)
    with (
        allocating_under(1e8),
        pytest.raises(ValueError, match="describes 2,000,000,000 bytes of voxels, but there are 120"),
    ):
        read_image(path)


@pytest.mark.parametrize("suffix", [".nrrd", ".mha"])
@pytest.mark.parametrize("values", [1, 2**16], ids=["blank", "incompressible"])
def test_compressed_voxels_need_no_more_memory_than_is_checked(allocating_under, tmp_path, suffix, values):
    voxels = np.random.default_rng(0).integers(0, values, (1, 20, 400, 400), np.uint16)
    write_image(tmp_path / f"a{suffix}", replace(noise(), data=voxels))
    with allocating_under(1.5 * voxels.nbytes):
        data = read_image(tmp_path / f"a{suffix}").data
    np.testing.assert_array_equal(data, voxels)


WRITE_TO_A_FULL_DISK = """
import pathlib, resource, sys
import numpy as np
from densefield.images.files import write_image
from densefield.images.image import Image
image = Image(np.random.default_rng(0).random((1, 20, 20, 20)), None, None, np.eye(4))
resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
for path in sys.argv[1:]:
    try:
        write_image(path, image, overwrite=True)
    except OSError as error:
        print(error.errno, error)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_a_full_disk_is_reported_and_leaves_the_older_files(tmp_path):
    paths = [tmp_path / f"a{suffix}" for suffix in (*SUFFIXES, ".nii.gz")]
    for path in paths:
        write_image(path, noise())
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    run = subprocess.run([sys.executable, "-c", WRITE_TO_A_FULL_DISK, *paths], capture_output=True, text=True)
    for path, line in zip(paths, run.stdout.splitlines(), strict=True):
        assert line.startswith(f"{errno.EFBIG} cannot write {written_files(path)[-1]}: ")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert run.stderr == ""
