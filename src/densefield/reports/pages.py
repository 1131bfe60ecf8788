"""Self-contained HTML pages. Whatever is filled in is escaped, so a case's name stays text."""

import base64
import io
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from jinja2 import Environment, PackageLoader, StrictUndefined

from densefield.images import atomic_write

_TEMPLATES = Environment(
    loader=PackageLoader("densefield.reports"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def write_page(path: Path, template: str, **content: Any) -> None:
    text = _TEMPLATES.get_template(template).render(content)
    with atomic_write(path) as temporary:
        # File names, and so case names, need not be valid UTF-8.
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace")


def as_data_url(picture: np.ndarray) -> str:
    """Of uint8 (y, x, 3). JPEG, since a page may hold thousands; with full colour, for labels of a few pixels."""
    stream = io.BytesIO()
    PIL.Image.fromarray(picture).save(stream, "JPEG", quality=80, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(stream.getvalue()).decode()}"
