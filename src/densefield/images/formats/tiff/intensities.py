"""ImageJ's calibration of intensities, which is also how it stores signed 16-bit values: plus 32768, and unsigned."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tifffile import TiffFile

from densefield.images.guards import damaged, decoding

# The codes of ImageJ's functions. That of a polynomial is one less than its degree.
_POLYNOMIALS = range(4)
_NO_FUNCTION = (20, 22)  # none, and a table that is not saved
_SIGNED_OFFSET = 2**15


@dataclass(frozen=True)
class Calibration:
    """A polynomial of the stored value.

    Attributes:
        coefficients: The constant first.
        clips_at_zero: Whether negative results are 0.
    """

    coefficients: tuple[float, ...]
    clips_at_zero: bool

    @property
    def dtype(self) -> np.dtype:
        if self.coefficients == (-_SIGNED_OFFSET, 1):
            return np.dtype(np.int16)
        return np.dtype(np.float32)

    def __call__(self, stored: np.ndarray) -> np.ndarray:
        # ImageJ holds signed values with the offset too, and its functions take those.
        levels = np.arange(2 ** (8 * stored.itemsize), dtype=np.float64)
        if stored.dtype.kind == "i":
            levels = np.roll(levels, _SIGNED_OFFSET)  # a negative index counts from the end
        return self._table(levels).astype(self.dtype)[stored]

    def _table(self, levels: np.ndarray) -> np.ndarray:
        values = np.polynomial.polynomial.polyval(levels, self.coefficients)
        if self.clips_at_zero:
            return np.maximum(values, 0)
        return values


class _LabelCalibration(Calibration):
    """A mask inherits the offset of the scan that it was drawn on, whether or not its labels were entered with it.

    Labels are small numbers, so each is the nearer to zero of its stored and its calibrated value.
    """

    def _table(self, levels: np.ndarray) -> np.ndarray:
        values = super()._table(levels)
        return np.where(np.abs(values) < levels, values, levels)


def read_calibration(tiff: TiffFile, dtype: np.dtype, path: Path, *, as_labels: bool) -> Calibration | None:
    """Return what turns the stored values into those that ImageJ shows, or None if they are the same."""
    fields = tiff.imagej_metadata or {}
    function = fields.get("cf")
    # ImageJ calibrates neither floats nor colours.
    is_grey_integer = dtype.name in ("uint8", "uint16", "int16") and tiff.pages.first.samplesperpixel == 1
    if function is None or function in _NO_FUNCTION or not is_grey_integer:
        return None
    if function not in _POLYNOMIALS:
        if as_labels:
            return None
        raise ValueError(
            f"{path} calibrates its intensities with ImageJ's function {function}, but only a straight line or a "
            "polynomial can be applied. In ImageJ, apply it with Image > Type > 32-bit, or remove it with "
            "Analyze > Calibrate, and save the image again."
        )

    with decoding(path):
        coefficients = tuple(float(fields.get(f"c{power}", "nan")) for power in range(int(function) + 2))
    if not np.isfinite(coefficients).all():
        raise damaged(path, f"its ImageJ calibration has the coefficients {coefficients}")
    clips_at_zero = fields.get("zeroclip") is True
    if not as_labels:
        if coefficients == (0, 1) and dtype.kind == "u":
            return None
        return Calibration(coefficients, clips_at_zero)
    has_signed_offset = coefficients[1:] == (1,) and coefficients[0] <= -_SIGNED_OFFSET
    if has_signed_offset and dtype.name == "uint16":
        return _LabelCalibration(coefficients, clips_at_zero=False)
    return None
