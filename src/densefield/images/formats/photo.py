"""PNG and JPEG files, and the GIF, BMP and WebP files that photo collections hold under those names."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import imagecodecs
import numpy as np
import PIL.Image
from PIL import BmpImagePlugin, ExifTags, GifImagePlugin, JpegImagePlugin, PngImagePlugin, WebPImagePlugin
from PIL.ImageFile import ImageFile

from densefield.images.atomic import atomic_write
from densefield.images.guards import check_size, decoding, lacks_header, lossy_labels, without_warnings
from densefield.images.image import GREY, RGB, Colour, Image, UnorientedHeader, unoriented_image

# Not PIL.Image.open: its limit on pixels is far below ours, and can be lifted only for the whole process.
_DECODERS: dict[bytes, Callable[[BinaryIO], ImageFile]] = {
    rb"\x89PNG": PngImagePlugin.PngImageFile,
    rb"\xff\xd8\xff": JpegImagePlugin.JpegImageFile,
    rb"GIF8": GifImagePlugin.GifImageFile,
    rb"BM": BmpImagePlugin.BmpImageFile,
    rb"RIFF....WEBP": WebPImagePlugin.WebPImageFile,
}
_PNG_BIT_DEPTH, _PNG_COLOUR_TYPE = 24, 25  # offsets in the file; Pillow exposes neither
_PNG_IS_COLOUR = 2
# For each EXIF orientation: whether to swap y and x, and then the steps along y and x.
_TURNS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


def read_photo(path: Path, *, as_labels: bool) -> Image:
    """Read a photo upright and without alpha. With `as_labels`, a palette's indices are not looked up."""
    with path.open("rb") as stream:
        start = stream.read(32)
        photo = _open(stream, start, path)
        if as_labels and photo.format in ("JPEG", "WEBP"):
            raise lossy_labels(path, str(photo.format))
        is_grey = _is_grey(photo, start) or (as_labels and photo.mode == "P")
        check_size((photo.height, photo.width, 1 if is_grey else 3), path, itemsize=2)
        with decoding(path):
            frames = getattr(photo, "n_frames", 1)
        if frames > 1:
            raise ValueError(f"{path} is an animation of {frames} frames, not one picture. Save a stack as TIFF.")
        with decoding(path):
            if photo.format == "PNG":
                photo.verify()  # decoding alone skips the checksums
                stream.seek(0)
                photo = PngImagePlugin.PngImageFile(stream)
            pixels = _decode(photo, start, path, as_labels=as_labels)
            palette = _palette(photo) if as_labels and photo.mode == "P" else {}
        turn = _TURNS.get(_exif_orientation(photo))

    data, alpha = np.split(np.atleast_3d(pixels).transpose(2, 0, 1), [1 if is_grey else 3])
    if as_labels and alpha.size and np.ptp(alpha) and _hides_a_class(data, alpha[0]):
        raise ValueError(
            f"{path} has one colour both clear and opaque, so its mask is partly drawn in its transparency. "
            "Flatten it onto a background of another colour, or save the alpha channel as a grey image."
        )
    if turn:
        swap, down, across = turn
        data = (data.swapaxes(1, 2) if swap else data)[:, ::down, ::across]
    image = unoriented_image(data, UnorientedHeader(turned=turn is not None), channel_names=GREY if is_grey else RGB)
    return replace(image, palette=palette)


def photo_header(path: Path) -> object:
    """Equal for photos of one format, size, type and palette. Decodes no pixels."""
    with path.open("rb") as stream:
        start = stream.read(32)
        photo = _open(stream, start, path)
    return photo.format, photo.size, photo.mode, _bit_depth(photo, start), photo.palette and photo.palette.getdata()


def check_png_grid(path: Path, image: Image) -> None:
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
    is_deep = data.dtype.name == "uint16" or data.max() > np.iinfo(np.uint8).max
    pixels = data.transpose(1, 2, 0).astype(np.uint16 if is_deep else np.uint8, order="C")
    with atomic_write(path) as temporary:
        if image.palette and len(data) == 1 and not is_deep:
            indexed = PIL.Image.fromarray(pixels[..., 0])
            indexed.putpalette([level for index in range(256) for level in image.palette.get(index, (0, 0, 0))])
            indexed.save(temporary, "PNG")
        else:
            temporary.write_bytes(imagecodecs.png_encode(pixels))  # Pillow cannot write 16-bit colour


def _hides_a_class(data: np.ndarray, alpha: np.ndarray) -> bool:
    colours = np.ravel_multi_index(tuple(data), (2**16,) * len(data))
    return bool(np.intersect1d(colours[alpha == alpha.min()], colours[alpha == alpha.max()]).size)


def _palette(photo: ImageFile) -> dict[int, Colour]:
    levels = photo.getpalette() or []
    return dict(enumerate(zip(levels[::3], levels[1::3], levels[2::3], strict=True)))


def _open(stream: BinaryIO, start: bytes, path: Path) -> ImageFile:
    for signature, decoder in _DECODERS.items():
        if re.match(signature, start, re.DOTALL):
            stream.seek(0)
            with decoding(path), without_warnings():  # of bad EXIF
                return decoder(stream)
    raise lacks_header(path, "a TIFF, PNG or JPEG header", export_as="one of those")


def _bit_depth(photo: ImageFile, start: bytes) -> int:
    return start[_PNG_BIT_DEPTH] if photo.format == "PNG" else 8


def _is_grey(photo: ImageFile, start: bytes) -> bool:
    if photo.format == "PNG":  # Pillow calls 16-bit grey with alpha RGBA
        return not start[_PNG_COLOUR_TYPE] & _PNG_IS_COLOUR
    return photo.mode in ("1", "L", "LA")


def _decode(photo: ImageFile, start: bytes, path: Path, *, as_labels: bool) -> np.ndarray:
    """Return (y, x) or (y, x, samples), with alpha last if there is any."""
    bits = _bit_depth(photo, start)
    if bits == 16 and photo.mode in ("RGB", "RGBA"):  # Pillow would cut these to 8 bits
        return imagecodecs.png_decode(path.read_bytes())
    if photo.mode == "CMYK" or (photo.mode == "P" and not as_labels):
        photo.info.pop("transparency", None)  # or Pillow warns that it is lost
        return np.asarray(photo.convert("RGB"))
    pixels = np.asarray(photo)
    if as_labels and photo.mode == "L" and bits < 8:  # Pillow stretches these to 0..255
        return pixels // (255 // (2**bits - 1))
    return pixels.astype(np.uint8) if photo.mode == "1" else pixels


def _exif_orientation(photo: ImageFile) -> int:
    """Unreadable EXIF leaves a photo as stored, as it does in viewers."""
    try:
        with without_warnings():
            return int(photo.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:
        return 1
