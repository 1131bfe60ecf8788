import csv
import gzip
from dataclasses import replace

import nibabel
import numpy as np
import pytest

from densefield.images.files import read_image, write_image
from densefield.images.image import RGB, Image
from densefield.images.orientation import align, align_both, canonical

AFFINE = np.array([[-0.9, 0, 0, 10], [0, 2, 0, 20], [0, 0, 3, 30], [0, 0, 0, 1]])


def nifti(shape=(5, 4, 3), kind=nibabel.Nifti1Image, unit="mm", dtype=np.int16):
    image = kind(np.arange(np.prod(shape)).reshape(shape).astype(dtype), AFFINE)
    image.header.set_xyzt_units(unit)
    return image


def save(path, image, **fields):
    """Set `fields` in the finished bytes, where nibabel cannot correct them."""
    content = image.to_bytes()
    size = image.header.sizeof_hdr
    header = type(image.header)(content[:size])
    for name, value in fields.items():
        header[name] = value
    content = header.binaryblock + content[size:]
    path.write_bytes(gzip.compress(content) if path.suffix.lower() == ".gz" else content)
    return path


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.Nii.GZ"])
@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
def test_axes_come_slowest_first_and_keep_their_place(tmp_path, name, kind):
    source = nifti(kind=kind)
    image = read_image(save(tmp_path / name, source))
    np.testing.assert_array_equal(image.data, source.get_fdata().T[None])
    np.testing.assert_allclose(image.affine @ [2, 3, 4, 1], [6.4, 26, 36, 1], rtol=1e-6)
    assert (image.spacing, image.unit) == ((3, 2, 0.9), "mm")


@pytest.mark.parametrize(
    ("stored", "read", "written", "one_channel"),
    [
        ((5, 4), (1, 4, 5), (5, 4), (5, 4)),
        ((5, 4, 1), (1, 4, 5), (5, 4, 1), (5, 4, 1)),
        ((5, 4, 1, 2), (2, 4, 5), (5, 4, 1, 2), (5, 4, 1)),
        ((5, 4, 3, 1), (1, 3, 4, 5), (5, 4, 3), (5, 4, 3)),
        ((5, 4, 3, 2), (2, 3, 4, 5), (5, 4, 3, 2), (5, 4, 3)),
        ((5, 4, 3, 1, 2), (2, 3, 4, 5), (5, 4, 3, 2), (5, 4, 3)),
    ],
)
def test_spatial_axes_and_channels_survive_a_round_trip(tmp_path, stored, read, written, one_channel):
    source = nifti(stored)
    image = read_image(save(tmp_path / "in.nii", source))
    assert image.data.shape == read
    assert image.spacing == (3, 2, 0.9)[-len(read) + 1 :]
    write_image(tmp_path / "all.nii.gz", image)
    write_image(tmp_path / "one.nii.gz", replace(image, data=image.data[:1]))
    output = nibabel.load(tmp_path / "all.nii.gz")
    np.testing.assert_array_equal(output.get_fdata(), source.get_fdata().reshape(written))
    np.testing.assert_allclose(output.affine, AFFINE, rtol=1e-6)
    assert nibabel.load(tmp_path / "one.nii.gz").shape == one_channel


def test_big_endian_voxels_become_native(tmp_path):
    voxels = np.arange(60, dtype=">i2").reshape(5, 4, 3)
    header = nibabel.Nifti1Header(endianness=">")
    image = read_image(save(tmp_path / "a.nii", nibabel.Nifti1Image(voxels, AFFINE, header, dtype=">i2")))
    assert image.data.dtype == np.dtype("=i2")
    np.testing.assert_array_equal(image.data[0], voxels.T)


def test_colours_become_channels(tmp_path):
    voxels = np.zeros((5, 4, 3), [("R", "u1"), ("G", "u1"), ("B", "u1")])
    voxels[4, 3, 2] = (7, 8, 9)
    image = read_image(save(tmp_path / "a.nii", nibabel.Nifti1Image(voxels, AFFINE)))
    assert image.data[:, 2, 3, 4].tolist() == [7, 8, 9]
    assert image.channel_names == RGB


def test_a_voxel_size_of_zero_is_no_spacing(tmp_path, caplog):
    image = read_image(save(tmp_path / "a.nii", nifti(), sform_code=0, pixdim=0))
    assert (image.spacing, image.unit) == (None, None)
    assert not caplog.records


def test_an_unset_data_offset_means_after_the_header(tmp_path):
    image = read_image(save(tmp_path / "a.nii", nifti(), vox_offset=0))
    np.testing.assert_array_equal(image.data[0], nifti().get_fdata().T)


@pytest.mark.parametrize(
    ("stated", "factor", "unit"), [("meter", 1000, "mm"), ("micron", 0.001, "mm"), ("unknown", 1, None)]
)
def test_units_are_millimetres_in_memory_and_the_sources_on_disk(tmp_path, stated, factor, unit):
    image = read_image(save(tmp_path / "in.nii", nifti(unit=stated)))
    assert image.unit == unit
    assert image.spacing == pytest.approx(np.array([3, 2, 0.9]) * factor)
    assert image.affine[:3, -1] == pytest.approx(np.array([10, 20, 30]) * factor)
    for version in (image, canonical(image)):
        write_image(tmp_path / "out.nii", version, overwrite=True)
        assert nibabel.load(tmp_path / "out.nii").header.get_xyzt_units()[0] == stated
        np.testing.assert_array_equal(align(read_image(tmp_path / "out.nii"), image).data, image.data)


@pytest.mark.parametrize(("qform_code", "sform_code"), [(1, 4), (1, 0), (0, 2), (0, 0)])
@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
@pytest.mark.parametrize("shape", [(5, 4, 3), (5, 4)])
def test_output_has_exactly_the_sources_transforms(tmp_path, qform_code, sform_code, kind, shape):
    fields = {"qform_code": qform_code, "sform_code": sform_code, "srow_y": [0.1, 2, 0, -7]}
    source = save(tmp_path / "in.nii", nifti(shape, kind), pixdim=[-1, 0.9, 2, 3, 1, 1, 1, 1], **fields)
    image = read_image(source)
    write_image(tmp_path / "out.nii", align(canonical(image), like=image))
    before, after = nibabel.load(source).header, nibabel.load(tmp_path / "out.nii").header
    assert type(after) is type(before)
    assert (after["qform_code"], after["sform_code"]) == (qform_code, sform_code)
    np.testing.assert_array_equal(after.get_qform(), before.get_qform())
    np.testing.assert_array_equal(after.get_sform(), before.get_sform())


def with_transforms(path, sform, sform_code):
    image = nifti()
    image.set_qform(nibabel.affines.from_matvec(np.diag([2, 2, 3]), [1, 1, 1]), "scanner")
    image.set_sform(np.block([[sform, np.ones((3, 1))], [np.eye(4)[3]]]), sform_code)
    image.header["pixdim"][1:4] = 2, 2, 3
    return save(path, image)


@pytest.mark.parametrize(
    ("steps", "message"),
    [([-2, 2, 2.5], "2×2×2.5 by its sform but of 2×2×3 by its qform"), ([-2, 2, 3], "mirror images")],
)
def test_a_sform_that_contradicts_the_qform_is_refused(tmp_path, steps, message):
    with pytest.raises(ValueError, match=rf"a\.nii .*{message}"):
        read_image(with_transforms(tmp_path / "a.nii", np.diag(steps), "scanner"))


def test_a_default_qform_and_a_tilted_gantry_contradict_nothing(tmp_path):
    image = nifti()
    image.set_qform(np.eye(4), "scanner", update_affine=False)
    assert read_image(save(tmp_path / "a.nii", image)).spacing == (3, 2, 0.9)
    tilted = np.array([[2, 0, 0], [0, 2, 1], [0, 0, 3]])
    assert read_image(with_transforms(tmp_path / "b.nii", tilted, "scanner")).spacing[0] == pytest.approx(10**0.5)


def with_unit_sform(path, zooms=(1.5, 1.5, 10), qform=None):
    image = nibabel.Nifti1Image(np.arange(60, dtype=np.int16).reshape(5, 4, 3), None)
    image.header.set_zooms(zooms)
    if qform is not None:
        image.header.set_qform(qform, "scanner")
    image.header.set_sform(np.diag([-1.0, -1, 1, 1]), "aligned")
    nibabel.save(image, path)
    return read_image(path)


@pytest.mark.parametrize(("qform", "spacing"), [(None, (10, 1.5, 1.5)), (AFFINE, (3, 2, 0.9))])
def test_a_unit_sform_leaves_the_voxel_size_to_pixdim(tmp_path, qform, spacing):
    image = with_unit_sform(tmp_path / "a.nii", qform=qform)
    assert image.spacing == spacing
    result = align(canonical(image), like=image)
    for name in ("b.nii", "b.mha", "b.tif"):
        write_image(tmp_path / name, result)
        written = read_image(tmp_path / name)
        assert written.spacing == pytest.approx(spacing)
        np.testing.assert_array_equal(align(written, like=image).data, image.data)
    before, after = (nibabel.load(tmp_path / name).header for name in ("a.nii", "b.nii"))
    assert after.get_zooms() == before.get_zooms()
    np.testing.assert_array_equal(after.get_best_affine(), before.get_best_affine())


def test_a_mask_saved_with_only_the_unit_sform_of_its_scan_lies_on_it(tmp_path):
    scan = with_unit_sform(tmp_path / "scan.nii")
    mask = with_unit_sform(tmp_path / "mask.nii", zooms=(1, 1, 1))
    assert align(mask, like=scan).spacing == scan.spacing
    assert [image.spacing for image in align_both(scan, like=mask)] == [scan.spacing] * 2
    with pytest.raises(ValueError, match="grids differ"):
        align(with_unit_sform(tmp_path / "other.nii", zooms=(2, 2, 5)), like=scan)


@pytest.mark.parametrize("code", ["aligned", "talairach", "mni"])
def test_a_registration_to_a_template_is_no_contradiction(tmp_path, code):
    fitted = np.array([[0.96, -0.28, 0], [0.28, 0.96, 0], [0, 0, 1]]) * [2.2, 2.1, 3.6]
    assert read_image(with_transforms(tmp_path / "a.nii", fitted, code)).spacing == pytest.approx((3.6, 2.1, 2.2))


def test_a_turned_slice_keeps_its_depth(tmp_path):
    write_image(tmp_path / "out.nii", canonical(read_image(save(tmp_path / "in.nii", nifti((5, 4, 1))))))
    assert nibabel.load(tmp_path / "out.nii").header.get_zooms() == pytest.approx((0.9, 2, 3))


def test_scaling_is_applied_and_then_dropped_with_all_free_text(tmp_path):
    source = nifti()
    source.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"Jane Doe"))
    text = dict.fromkeys(["descrip", "aux_file", "db_name", "intent_name"], b"Jane Doe")
    image = read_image(save(tmp_path / "in.nii", source, scl_slope=0.5, scl_inter=-9, cal_max=900, **text))
    np.testing.assert_array_equal(image.data[0], source.get_fdata().T * 0.5 - 9)
    write_image(tmp_path / "out.nii", replace(image, data=(image.data > 0).astype(np.uint8)))
    output = nibabel.load(tmp_path / "out.nii")
    assert np.unique(output.get_fdata()).tolist() == [0, 1]
    assert output.header["cal_max"] == 0
    assert b"Jane" not in (tmp_path / "out.nii").read_bytes()


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float16, np.float64])
@pytest.mark.parametrize("shape", [(1, 3, 4, 5), (3, 4, 5)])
def test_images_made_in_memory_can_be_written(tmp_path, dtype, shape):
    affine = AFFINE[:, [2, 1, 0, 3][-len(shape) :]]
    data = np.random.default_rng(0).integers(0, 3, shape).astype(dtype)
    write_image(tmp_path / "a.NII.GZ", Image(data, None, "mm", affine))
    image = read_image(tmp_path / "a.NII.GZ")
    np.testing.assert_array_equal(image.data, data)
    np.testing.assert_allclose(image.affine, affine, rtol=1e-6)
    assert image.unit == "mm"


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("a.nii", lambda content: content[:-20], "truncated"),
        ("a.nii.gz", lambda content: content[:-200], "truncated"),
        ("a.nii.gz", lambda content: content[:-8] + bytes(4) + content[-4:], "damaged .CRC"),
        ("a.nii.gz", gzip.decompress, "not compressed"),
        ("a.nii", lambda content: b"", "NIfTI header"),
        ("a.nii", lambda content: b"<html>" * 200, "NIfTI header"),
    ],
)
def test_damaged_files_are_named(tmp_path, name, damage, message):
    path = save(tmp_path / name, nifti((20, 20, 20)))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=f"{name} .*{message}"):
        read_image(path)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"datatype": 32, "bitpix": 64}, "complex"),
        ({"datatype": 77}, "damaged"),
        ({"srow_z": [0, 0, 0, 0]}, "singular"),
        ({"srow_x": [1, 1, 0, 0], "srow_y": [1, 1, 0, 0]}, "singular"),
        ({"srow_x": [1, 0, 0, np.nan]}, "non-finite"),
        ({"sform_code": 0, "qform_code": 1, "quatern_b": 2}, "invalid qform"),
        ({"dim": [3, 30000, 30000, 30000, 1, 1, 1, 1]}, "over the limit of 2,147,483,648"),
        ({"dim": [3, 5, 0, 3, 1, 1, 1, 1]}, r"shape \(5, 0, 3\)"),
        ({"dim": [5, 5, 1, 3, 2, 2, 1, 1]}, "one axis of channels"),
    ],
)
def test_unusable_headers_are_named(tmp_path, fields, message):
    with pytest.raises(ValueError, match=f"a.nii .*{message}"):
        read_image(save(tmp_path / "a.nii", nifti(), **fields))


def test_real_files_have_their_known_shape_spacing_and_range(real_data):
    table = (real_data / "formats" / "EXPECTED.tsv").read_text(encoding="utf-8").splitlines()
    rows = [row for row in csv.DictReader(table, delimiter="\t") if ".nii" in row["file"]]
    assert rows
    for row in rows:
        image = read_image(real_data / "formats" / row["file"])
        x, y, z, channels, *_ = map(int, [*row["shape"].split("x"), 1])
        assert image.data.shape == (channels, z, y, x)
        assert image.spacing[::-1] == pytest.approx([float(step) for step in row["spacing"].split(",")])
        extremes = np.nanmin(image.data), np.nanmax(image.data)
        assert extremes == pytest.approx((float(row["min"]), float(row["max"])))
