import struct
import zlib

import imagecodecs
import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest

from densefield.images.files import read_image, write_image
from densefield.images.image import GREY, RGB, Image
from densefield.images.labels import read_labels
from densefield.images.orientation import canonical


def noise(*shape, dtype="uint8"):
    return np.random.default_rng(0).integers(0, np.iinfo(dtype).max, shape, dtype)


def grey_png(width, height, bits, rows):
    chunks = [b"IHDR" + struct.pack(">IIB4x", width, height, bits), b"IDAT" + zlib.compress(rows), b"IEND"]
    framed = [struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks]
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def in_memory(data):
    return Image(data, None, None, np.eye(4)[:, 4 - data.ndim :])


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize(("samples", "names"), [(1, GREY), (2, GREY), (3, RGB), (4, RGB)])
def test_png_keeps_its_depth_and_loses_alpha(tmp_path, samples, names, dtype):
    pixels = noise(6, 7, samples, dtype=dtype)
    (tmp_path / "a.PNG").write_bytes(imagecodecs.png_encode(pixels))
    image = read_image(tmp_path / "a.PNG")
    np.testing.assert_array_equal(image.data, pixels.transpose(2, 0, 1)[: len(names)], strict=True)
    np.testing.assert_array_equal(canonical(image).data, image.data)
    assert (image.channel_names, image.spacing) == (names, None)
    assert image.data.flags.writeable


@pytest.mark.parametrize(
    ("kind", "mode"), [("JPEG", "RGB"), ("JPEG", "CMYK"), *[(kind, "RGB") for kind in ("PNG", "GIF", "BMP", "TIFF")]]
)
def test_content_decides_the_decoder(tmp_path, kind, mode):
    PIL.Image.new("RGB", (7, 6), (200, 90, 10)).convert(mode).save(tmp_path / "a.jpg", kind, dpi=(300, 300))
    image = read_image(tmp_path / "a.jpg")
    np.testing.assert_allclose(image.data[:, 0, 0], (200, 90, 10), atol=3)
    assert (image.channel_names, image.spacing) == (RGB, None)


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
@pytest.mark.parametrize("orientation", range(10))
def test_photos_are_read_as_viewers_show_them(tmp_path, name, orientation):
    exif = PIL.Image.Exif()
    exif[274] = orientation
    PIL.Image.fromarray(noise(6, 7, 3)).save(tmp_path / name, exif=exif)
    with PIL.Image.open(tmp_path / name) as photo:
        shown = np.asarray(PIL.ImageOps.exif_transpose(photo))
    np.testing.assert_array_equal(read_image(tmp_path / name).data.transpose(1, 2, 0), shown)


@pytest.mark.parametrize("exif", [b"Exif\0\0rubbish", b"Exif\0\0II*\0\x08\0\0\0\x09\0\x12"])
def test_damaged_exif_does_not_stop_a_photo(tmp_path, exif):
    PIL.Image.fromarray(noise(6, 7)).save(tmp_path / "a.jpg", exif=exif)
    assert read_image(tmp_path / "a.jpg").data.shape == (1, 6, 7)


def test_palette_gives_colours_to_images_and_indices_to_labels(tmp_path):
    indices, palette = noise(6, 7) % 4, noise(4, 3)
    photo = PIL.Image.fromarray(indices)
    photo.putpalette(palette.tobytes())
    photo.save(tmp_path / "a.png", transparency=bytes([0, 128, 255, 255]))
    np.testing.assert_array_equal(read_image(tmp_path / "a.png").data, palette.T[:, indices])
    np.testing.assert_array_equal(read_labels(tmp_path / "a.png").data, indices[None])


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize(("mode", "value"), [("1", 1), ("RGB", 255), ("RGBA", 255), ("LA", 255)])
def test_grey_masks_are_labels_in_any_mode(tmp_path, name, mode, value):
    mask = noise(6, 7) > 127
    PIL.Image.fromarray(mask).convert(mode).save(tmp_path / name)
    labels = read_labels(tmp_path / name)
    np.testing.assert_array_equal(labels.data, mask[None] * np.uint8(value), strict=True)
    assert labels.channel_names == ()


def test_two_bit_labels_are_not_stretched(tmp_path):
    (tmp_path / "a.png").write_bytes(grey_png(4, 1, 2, bytes([0, 0b00011011])))
    assert read_labels(tmp_path / "a.png").data.tolist() == [[[0, 1, 2, 3]]]


def test_a_black_class_on_a_clear_background_is_not_lost(tmp_path):
    pixels = np.uint8([[(0, 0, 0, 0), (255, 0, 0, 255), (0, 0, 0, 255)]])
    PIL.Image.fromarray(pixels[:, :2]).save(tmp_path / "a.png")
    assert len(np.unique(read_labels(tmp_path / "a.png").data)) == 2
    PIL.Image.fromarray(pixels).save(tmp_path / "a.png")
    with pytest.raises(ValueError, match="clear and opaque"):
        read_labels(tmp_path / "a.png")


def test_a_jpeg_with_no_few_levels_is_no_mask_whatever_its_name(tmp_path):
    PIL.Image.linear_gradient("L").save(tmp_path / "a.png", "JPEG")
    with pytest.raises(ValueError, match="changes label values"):
        read_labels(tmp_path / "a.png")


def test_an_animation_is_not_cut_to_its_first_frame(tmp_path):
    first, second = map(PIL.Image.fromarray, noise(2, 6, 7))
    first.save(tmp_path / "a.png", save_all=True, append_images=[second])
    with pytest.raises(ValueError, match="2 frames"):
        read_image(tmp_path / "a.png")


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_truncated_photos_are_refused(tmp_path, name):
    PIL.Image.fromarray(noise(30, 40, 3)).save(tmp_path / name)
    whole = (tmp_path / name).read_bytes()
    for length in range(0, len(whole) - 20, 23):
        (tmp_path / name).write_bytes(whole[:length])
        with pytest.raises(ValueError, match=rf"{name} .*truncated"):
            read_image(tmp_path / name)


def test_our_limit_on_size_replaces_pillows(tmp_path, monkeypatch):
    monkeypatch.setattr(PIL.Image, "MAX_IMAGE_PIXELS", 10)
    (tmp_path / "a.png").write_bytes(grey_png(7, 6, 8, bytes(6 * 8)))
    assert read_image(tmp_path / "a.png").data.shape == (1, 6, 7)
    assert PIL.Image.MAX_IMAGE_PIXELS == 10
    (tmp_path / "a.png").write_bytes(grey_png(60_000, 60_000, 8, b""))
    with pytest.raises(ValueError, match="3,600,000,000 voxels"):
        read_image(tmp_path / "a.png")


@pytest.mark.parametrize(
    "data", [noise(1, 6, 3), noise(3, 6, 7), noise(3, 6, 7, dtype="uint16"), noise(1, 6, 7, dtype="int16")]
)
def test_png_round_trip(tmp_path, data):
    write_image(tmp_path / "a.png", in_memory(data))
    np.testing.assert_array_equal(read_image(tmp_path / "a.png").data, data)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.jpg", noise(1, 6, 7)),
        ("a.png", noise(1, 5, 6, 7)),
        ("a.png", noise(4, 6, 7)),
        ("a.png", np.full((1, 6, 7), 0.5)),
        ("a.png", np.full((1, 6, 7), -1)),
        ("a.png", np.full((1, 6, 7), 65536)),
    ],
)
def test_what_a_photo_would_change_is_not_written(tmp_path, name, data):
    with pytest.raises(ValueError, match=rf"[/\\]{name}: .*\.tif"):
        write_image(tmp_path / name, in_memory(data))
    assert not list(tmp_path.iterdir())
