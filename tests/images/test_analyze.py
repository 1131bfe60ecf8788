import gzip
from dataclasses import replace

import nibabel
import numpy as np
import pytest
from scipy.io import savemat

from densefield.images.files import read_image, write_image, written_files
from densefield.images.orientation import align, canonical, for_model

VOXELS = np.arange(60, dtype=np.int16).reshape(5, 4, 3)
OBLIQUE = np.array([[0.72, -1.2, 0, 10], [0.54, 1.6, 0, 20], [0, 0, 3, 30], [0, 0, 0, 1]])


def save(path, voxels=VOXELS, order="<", **fields):
    header = nibabel.Spm2AnalyzeHeader(endianness=order)
    header.set_data_dtype(voxels.dtype)
    header.set_data_shape(voxels.shape)
    header["pixdim"][1:4] = 0.9, 2, 3
    for name, value in fields.items():
        header[name] = value
    path.write_bytes(header.binaryblock)
    path.with_suffix(".img").write_bytes(voxels.astype(header.get_data_dtype()).tobytes("F"))
    return path


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("origin", [0, (2, 3, 1, 0, 0)])
@pytest.mark.parametrize("shape", [(5, 4, 3), (5, 12, 1), (5, 2, 3, 2)])
def test_analyze_is_read_as_spm_does_and_stays_analyze(tmp_path, order, origin, shape):
    text = dict.fromkeys(["descrip", "patient_id", "db_name", "exp_date"], b"Jane Doe")
    path = save(tmp_path / "in.hdr", VOXELS.reshape(shape), order, origin=origin, scl_slope=0.5, scl_inter=-9, **text)
    image, source = read_image(path), nibabel.load(path)
    np.testing.assert_array_equal(image.data.squeeze(), source.get_fdata().T.squeeze())
    np.testing.assert_allclose(image.affine[:, -3:], source.affine[:, [1, 0, 3]])
    assert for_model(image).spacing[-2:] == (2, 0.9)

    write_image(tmp_path / "out.hdr", align(canonical(image), like=image))
    output = nibabel.load(tmp_path / "out.hdr")
    assert type(output) is nibabel.Spm2AnalyzeImage
    np.testing.assert_array_equal(output.get_fdata(), source.get_fdata())
    np.testing.assert_array_equal(output.affine, nibabel.load(path).affine)
    assert b"Jane" not in (tmp_path / "out.hdr").read_bytes()
    assert not (tmp_path / "out.mat").exists()


def test_a_display_range_is_not_a_scale_factor(tmp_path):
    image = read_image(save(tmp_path / "a.hdr", scl_slope=0, glmax=255, cal_max=3))
    np.testing.assert_array_equal(image.data[0], VOXELS.T)


def test_units_become_millimetres_and_no_spacing_is_invented(tmp_path):
    for fields, spacing, unit in (({"vox_units": b"um"}, (3e-3, 2e-3, 9e-4), "mm"), ({"pixdim": 0}, None, None)):
        image = read_image(save(tmp_path / "in.hdr", **fields))
        write_image(tmp_path / "out.hdr", image, overwrite=True)
        for result in (image, read_image(tmp_path / "out.hdr")):
            assert (result.spacing, result.unit) == (spacing and pytest.approx(spacing), unit)


def test_an_orient_code_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"in\.hdr calls its slices sagittal"):
        read_image(save(tmp_path / "in.hdr", orient=b"\2"))


@pytest.mark.parametrize(
    ("dtype", "value", "written"),
    [(bool, 1, "u1"), ("i1", -5, "i2"), ("u2", 65535, "i4"), ("i8", 7, "i2"), ("u8", 2**40, "f8"), ("f2", 0.5, "f4")],
)
def test_types_that_analyze_lacks_are_widened(tmp_path, dtype, value, written):
    image = read_image(save(tmp_path / "in.hdr"))
    write_image(tmp_path / "out.hdr", replace(image, data=np.full(image.data.shape, value, dtype)))
    output = nibabel.load(tmp_path / "out.hdr")
    assert output.get_data_dtype() == written
    assert (output.get_fdata() == value).all()


def test_a_grid_that_analyze_cannot_hold_is_written_as_nifti(tmp_path):
    upright = canonical(read_image(save(tmp_path / "in.hdr")))
    write_image(tmp_path / "out.hdr", upright)
    output = nibabel.load(tmp_path / "out.hdr")
    assert type(output) is nibabel.Nifti1Pair
    np.testing.assert_allclose(output.affine[:, [2, 1, 0, 3]], upright.affine, rtol=1e-6)


@pytest.mark.parametrize("suffix", [".hdr", ".hdr.gz"])
def test_a_mat_file_places_the_image_and_its_output(tmp_path, suffix):
    nibabel.Spm99AnalyzeImage(VOXELS, OBLIQUE).to_filename(tmp_path / f"in{suffix}")
    image = read_image(tmp_path / f"in{suffix}")
    np.testing.assert_allclose(image.affine, OBLIQUE[:, [2, 1, 0, 3]])
    write_image(tmp_path / f"out{suffix}", image)
    np.testing.assert_allclose(nibabel.load(tmp_path / f"out{suffix}").affine, OBLIQUE)


def test_the_older_matrix_is_mirrored(tmp_path):
    savemat(tmp_path / "a.mat", {"M": OBLIQUE})
    path = save(tmp_path / "a.hdr")
    np.testing.assert_allclose(read_image(path).affine, nibabel.load(path).affine[:, [2, 1, 0, 3]])


def test_an_older_mat_file_does_not_misplace_a_new_image(tmp_path):
    savemat(tmp_path / "out.mat", {"mat": OBLIQUE})
    assert tmp_path / "out.mat" in written_files(tmp_path / "out.hdr")
    image = read_image(save(tmp_path / "in.hdr"))
    write_image(tmp_path / "out.hdr", image, overwrite=True)
    np.testing.assert_allclose(read_image(tmp_path / "out.hdr").affine, image.affine)


@pytest.mark.parametrize("variables", [{"results": 1}, {"mat": np.eye(3)}, {"mat": np.dstack([OBLIQUE, np.eye(4)])}])
def test_any_other_mat_file_is_neither_ignored_nor_replaced(tmp_path, variables):
    image = read_image(save(tmp_path / "a.hdr"))
    savemat(tmp_path / "a.mat", variables)
    with pytest.raises(ValueError, match=r"a\.mat .*one 4×4 matrix"):
        read_image(tmp_path / "a.hdr")
    with pytest.raises(ValueError, match=r"a\.mat .*Move it away"):
        write_image(tmp_path / "a.hdr", image, overwrite=True)


@pytest.mark.parametrize("kind", [nibabel.Nifti1Pair, nibabel.Nifti2Pair])
def test_a_nifti_pair_stays_one(tmp_path, kind):
    kind(VOXELS, OBLIQUE).to_filename(tmp_path / "in.hdr")
    write_image(tmp_path / "out.img", read_image(tmp_path / "in.img"))
    output = nibabel.load(tmp_path / "out.hdr")
    assert type(output) is kind
    np.testing.assert_array_equal(output.get_fdata(), VOXELS)
    np.testing.assert_array_equal(output.affine, nibabel.load(tmp_path / "in.hdr").affine)


@pytest.mark.parametrize(
    "names", [("é b.HDR", "é b.IMG"), ("b.Hdr", "b.IMG"), ("b.hdr", "b.img.gz"), ("b.hdr.GZ", "b.img")]
)
def test_either_file_of_a_pair_may_be_named(tmp_path, names):
    save(tmp_path / "a.hdr")
    for name, source in zip(names, ("a.hdr", "a.img"), strict=True):
        content = (tmp_path / source).read_bytes()
        (tmp_path / name).write_bytes(gzip.compress(content) if name.lower().endswith(".gz") else content)
    for name in names:
        np.testing.assert_array_equal(read_image(tmp_path / name).data[0], VOXELS.T)


def test_voxels_without_their_header_are_named(tmp_path):
    save(tmp_path / "a.hdr").unlink()
    with pytest.raises(ValueError, match=r"a\.img is half of a pair, and a\.hdr is missing"):
        read_image(tmp_path / "a.img")


@pytest.mark.parametrize(("content", "found"), [(b"ENVI\nsamples = 5\n", "ENVI"), (b"#?RADIANCE\n" * 99, "Radiance")])
def test_other_formats_named_hdr_are_recognised(tmp_path, content, found):
    (tmp_path / "a.hdr").write_bytes(content)
    with pytest.raises(ValueError, match=f"a.hdr is an? {found}"):
        read_image(tmp_path / "a.hdr")


def test_a_real_pair_matches_its_single_file(real_data):
    pair, single = (read_image(real_data / f"formats/nifti/minimal.{suffix}") for suffix in ("hdr", "nii"))
    np.testing.assert_array_equal(align(pair, like=single).data, single.data)
    assert pair.spacing == (3, 3, 3)
