"""Self-contained HTML pages. Whatever is filled in is escaped, so a case's name stays text."""

import base64
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from jinja2 import Environment, PackageLoader, StrictUndefined

from densefield.images.atomic import atomic_write

PAGE_FILE = "report.html"

_TEMPLATES = Environment(
    loader=PackageLoader("densefield.reports"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


@dataclass(frozen=True)
class Picture:
    """The content of a PNG file."""

    png: bytes
    title: str = ""
    note: str = ""

    @property
    def url(self) -> str:
        return _data_url(self.png, "png")

    @property
    def width(self) -> int:
        return PIL.Image.open(io.BytesIO(self.png)).width


def write_page(path: Path, template: str, **content: Any) -> None:
    text = _TEMPLATES.get_template(template).render(content)
    with atomic_write(path) as temporary:
        # File names, and so case names, need not be valid UTF-8.
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace")


def as_jpeg_url(picture: np.ndarray) -> str:
    """A data URL of a uint8 (y, x[, 3]) picture, small enough for a page to hold thousands."""
    stream = io.BytesIO()
    # Colour is not subsampled, or it would blur labels of a few pixels.
    PIL.Image.fromarray(picture).save(stream, "JPEG", quality=80, subsampling=0)
    return _data_url(stream.getvalue(), "jpeg")


def as_png_url(picture: np.ndarray, palette: np.ndarray | None = None) -> str:
    """A data URL of a uint8 (y, x[, 3]) picture, or of indices into a `palette` of RGBA from 0 to 1."""
    image = PIL.Image.fromarray(picture)
    if palette is not None:
        image.putpalette(np.rint(255 * palette).astype(np.uint8).tobytes(), "RGBA")
    stream = io.BytesIO()
    image.save(stream, "PNG")
    return _data_url(stream.getvalue(), "png")


def _data_url(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
