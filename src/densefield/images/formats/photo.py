"""PNG, JPEG, GIF and BMP files, and the WebP files that photo collections hold under those names.

Each is turned upright by its own EXIF orientation, as viewers show it, and results are written upright. Colour profiles
are ignored, and so are dots per inch, which are a print setting and no pixel size.
"""

import io
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

import imagecodecs
import numpy as np
import PIL.Image
from PIL import BmpImagePlugin, ExifTags, GifImagePlugin, JpegImagePlugin, PngImagePlugin, WebPImagePlugin
from PIL.ImageFile import ImageFile

from densefield.images.atomic import atomic_write
from densefield.images.embedded import KEY, text_to_embed, with_embedded
from densefield.images.formats.jpeg_masks import restore_levels
from densefield.images.guards import check_size, decoding, lacks_header, lossy_labels, without_warnings
from densefield.images.image import GREY, RGB, Colour, Image, UnorientedHeader, unoriented_image

# Not PIL.Image.open: its limit on pixels is far below ours, and can be lifted only for the whole process.
_DECODERS_BY_SIGNATURE: dict[bytes, Callable[[BinaryIO], ImageFile]] = {
    rb"\x89PNG": PngImagePlugin.PngImageFile,
    rb"\xff\xd8\xff": JpegImagePlugin.JpegImageFile,
    rb"GIF8": GifImagePlugin.GifImageFile,
    rb"BM": BmpImagePlugin.BmpImageFile,
    rb"RIFF....WEBP": WebPImagePlugin.WebPImageFile,
}
_FIRST_BYTES = 32
# Pillow exposes neither the bit depth of a PNG nor its colour type, so they are read from the first bytes.
_PNG_BIT_DEPTH_OFFSET = 24
_PNG_COLOUR_TYPE_OFFSET = 25
_PNG_COLOUR_BIT = 2
_PNG_HEADER_BYTES = 33


class _ExifTurn(NamedTuple):
    """How to make a photo upright: swap y and x if `transpose`, and then reverse each axis whose step is -1."""

    transpose: bool
    y_step: int
    x_step: int


_TURNS_BY_ORIENTATION = {
    2: _ExifTurn(False, 1, -1),
    3: _ExifTurn(False, -1, -1),
    4: _ExifTurn(False, -1, 1),
    5: _ExifTurn(True, 1, 1),
    6: _ExifTurn(True, 1, -1),
    7: _ExifTurn(True, -1, -1),
    8: _ExifTurn(True, -1, 1),
}


def read_photo(path: Path, *, as_labels: bool) -> Image:
    """Read a photo upright and without alpha. With `as_labels`, a palette's indices are not looked up."""
    with path.open("rb") as stream:
        first_bytes = stream.read(_FIRST_BYTES)
        photo = _open_photo(stream, first_bytes, path)
        if as_labels and photo.format == "WEBP":
            raise lossy_labels(path, "WEBP")
        # Encoders of GIF order each file's palette anew, so only its colours mean the same in every mask.
        keeps_indices = as_labels and photo.mode == "P" and photo.format != "GIF"
        is_grey = _is_grey(photo, first_bytes) or keeps_indices
        channel_names = GREY if is_grey else RGB
        check_size((photo.height, photo.width, len(channel_names)), path, itemsize=2)
        _check_one_frame(photo, path)
        with decoding(path):
            if photo.format == "PNG":
                photo.verify()  # decoding alone skips the checksums
                stream.seek(0)
                photo = PngImagePlugin.PngImageFile(stream)
            pixels = _decode(photo, first_bytes, path, as_labels=as_labels, keeps_indices=keeps_indices)
            palette = {}
            if keeps_indices:
                palette = _palette(photo)
        turn = _TURNS_BY_ORIENTATION.get(_exif_orientation(photo))

    samples = np.atleast_3d(pixels).transpose(2, 0, 1)
    data, alpha = np.split(samples, [len(channel_names)])
    if as_labels and alpha.size:
        _check_alpha_hides_no_label(data, alpha[0], path)
    if as_labels and photo.format == "JPEG":
        data = restore_levels(data, path)
    if turn:
        if turn.transpose:
            data = data.swapaxes(1, 2)
        data = data[:, :: turn.y_step, :: turn.x_step]
    image = unoriented_image(data, UnorientedHeader(turned=turn is not None), channel_names=channel_names)
    return with_embedded(replace(image, palette=palette), photo.info.get(KEY), path)


def photo_header(path: Path) -> object:
    """Return a value that is equal for photos of one format, size, type and palette. No pixels are decoded."""
    with path.open("rb") as stream:
        first_bytes = stream.read(_FIRST_BYTES)
        photo = _open_photo(stream, first_bytes, path)
    palette = None
    if photo.palette:
        palette = photo.palette.getdata()
    return photo.format, photo.size, photo.mode, _bit_depth(photo, first_bytes), palette


def check_png_grid(path: Path, image: Image) -> None:
    """Refuse an image whose shape or type PNG cannot hold."""
    data = image.data
    if data.ndim != 3 or len(data) not in (1, 3):
        raise ValueError(
            f"cannot write {path}: the image is {data.ndim - 1}D with {len(data)} channel(s), "
            "but PNG holds 2D images of one or three. Write a .tif file instead."
        )
    if data.dtype.kind == "f":
        raise ValueError(
            f"cannot write {path}: the pixels are {data.dtype}, but PNG holds integers from 0 to 65535. "
            "Write a .tif file instead."
        )


def write_png(path: Path, image: Image) -> None:
    check_png_grid(path, image)
    data = image.data
    if data.min() < 0 or data.max() > np.iinfo(np.uint16).max:
        raise ValueError(
            f"cannot write {path}: the pixels are {data.dtype} from {data.min():g} to {data.max():g}, "
            "but PNG holds integers from 0 to 65535. Write a .tif file instead."
        )
    has_16_bits = data.dtype.name == "uint16" or data.max() > np.iinfo(np.uint8).max
    dtype = np.uint16 if has_16_bits else np.uint8
    pixels = data.transpose(1, 2, 0).astype(dtype, order="C")
    if image.palette and len(data) == 1 and not has_16_bits:
        content = _encode_indexed(pixels[..., 0], image.palette)
    else:
        content = bytes(imagecodecs.png_encode(pixels))  # Pillow cannot write 16-bit colour
    text = text_to_embed(image, with_placement=True)
    with atomic_write(path) as temporary, temporary.open("wb") as stream:
        stream.write(content[:_PNG_HEADER_BYTES])
        if text:
            PngImagePlugin.putchunk(stream, b"tEXt", f"{KEY}\0{text}".encode())
        stream.write(content[_PNG_HEADER_BYTES:])


def _encode_indexed(indices: np.ndarray, palette: Mapping[int, Colour]) -> bytes:
    levels: list[int] = []
    for index in range(256):
        levels.extend(palette.get(index, (0, 0, 0)))
    indexed = PIL.Image.fromarray(indices)
    indexed.putpalette(levels)
    content = io.BytesIO()
    indexed.save(content, "PNG")
    return content.getvalue()


def _open_photo(stream: BinaryIO, first_bytes: bytes, path: Path) -> ImageFile:
    for signature, decoder in _DECODERS_BY_SIGNATURE.items():
        if re.match(signature, first_bytes, re.DOTALL):
            stream.seek(0)
            with decoding(path), without_warnings():  # Pillow warns of bad EXIF
                return decoder(stream)
    raise lacks_header(path, "a TIFF, PNG or JPEG header", export_as="one of those")


def _check_one_frame(photo: ImageFile, path: Path) -> None:
    with decoding(path):
        frames = getattr(photo, "n_frames", 1)
    if frames > 1:
        raise ValueError(f"{path} is an animation of {frames} frames, not one picture. Save a stack as TIFF.")


def _check_alpha_hides_no_label(data: np.ndarray, alpha: np.ndarray, path: Path) -> None:
    """Refuse a mask in which two regions differ only in their transparency, which is dropped."""
    if alpha.min() == alpha.max():
        return
    colours = np.ravel_multi_index(tuple(data), (2**16,) * len(data))  # one number for each colour
    clear_colours = colours[alpha == alpha.min()]
    opaque_colours = colours[alpha == alpha.max()]
    if np.intersect1d(clear_colours, opaque_colours).size:
        raise ValueError(
            f"{path} has one colour both clear and opaque, so its mask is partly drawn in its transparency. "
            "Flatten it onto a background of another colour, or save the alpha channel as a grey image."
        )


def _bit_depth(photo: ImageFile, first_bytes: bytes) -> int:
    if photo.format == "PNG":
        return first_bytes[_PNG_BIT_DEPTH_OFFSET]
    return 8


def _is_grey(photo: ImageFile, first_bytes: bytes) -> bool:
    if photo.format == "PNG":  # Pillow calls 16-bit grey with alpha RGBA
        return not first_bytes[_PNG_COLOUR_TYPE_OFFSET] & _PNG_COLOUR_BIT
    return photo.mode in ("1", "L", "LA")


def _decode(photo: ImageFile, first_bytes: bytes, path: Path, *, as_labels: bool, keeps_indices: bool) -> np.ndarray:
    """Return the pixels as (y, x) or (y, x, samples), with alpha last if there is any."""
    bits = _bit_depth(photo, first_bytes)
    if bits == 16 and photo.mode in ("RGB", "RGBA"):  # Pillow would cut these to 8 bits
        return imagecodecs.png_decode(path.read_bytes())
    if photo.mode == "CMYK" or (photo.mode == "P" and not keeps_indices):
        photo.info.pop("transparency", None)  # or Pillow warns that it is lost
        return np.asarray(photo.convert("RGB"))
    pixels = np.asarray(photo)
    if as_labels and photo.mode == "L" and bits < 8:  # Pillow stretches these to 0..255
        return pixels // (255 // (2**bits - 1))
    if photo.mode == "1":
        return pixels.astype(np.uint8)
    return pixels


def _palette(photo: ImageFile) -> dict[int, Colour]:
    levels = photo.getpalette() or []
    colours = zip(levels[::3], levels[1::3], levels[2::3], strict=True)
    return dict(enumerate(colours))


def _exif_orientation(photo: ImageFile) -> int:
    try:
        with without_warnings():
            return int(photo.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:
        return 1  # unreadable EXIF leaves a photo as stored, as it does in viewers
