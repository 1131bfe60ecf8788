"""A case's errors marked over its scan, as strips of slices that a page shows one at a time."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import PIL.Image
from matplotlib.colors import to_rgba_array

from densefield.reports.figures import (
    GREY,
    PAGE_PALETTE,
    SKY,
    VERMILION,
    YELLOW,
    coarsest_axis,
    grey_window,
    label_colours,
    page_legend,
)
from densefield.reports.pages import as_jpeg_url, as_png_url

# Each has a colour and an opacity. Where voxels are merged, the later mark wins.
_MARKS = {
    "background": ("#000000", 0.0),
    "ignored": (GREY, 0.7),
    "correct": ("#005A40", 0.55),  # dark, to differ from every error in lightness too
    "error in a skipped slice": ("#FFFFFF", 0.6),
    "wrong label": (YELLOW, 1.0),
    "false": (VERMILION, 1.0),
    "missed": (SKY, 1.0),
}
_, _IGNORED, _CORRECT, _SKIPPED, _WRONG, _FALSE, _MISSED = range(len(_MARKS))
_MARK_COLOURS = to_rgba_array(list(_MARKS.values()))
_TRUTH_OPACITY = 0.65
_MOST_LABELS = 254

_LONGEST_SIDE = 320  # a phone shows as many pixels
_FEWEST_SLICES, _MOST_SLICES = 8, 48
_PIXELS_A_CASE = 20_000_000
_MOST_LOSSLESS_PIXELS = 300_000


@dataclass(frozen=True, kw_only=True)
class CaseView:
    """`image` is (C, *S), turned by `for_model`. `truth`, and each prediction under its title, are (*S) label codes.

    `is_placed` says that the rows run towards anterior or superior, which then goes to the top. By default a
    volume's are taken to, and a 2D image's are not.
    """

    caption: str
    image: np.ndarray | None
    is_colour: bool = False
    truth: np.ndarray
    predictions: Mapping[str, np.ndarray]
    label_names: Mapping[int, str]
    background: int = 0
    ignore_label: int | None = None
    spacing: Sequence[float] | None = None
    is_placed: bool | None = None


@dataclass(frozen=True, kw_only=True)
class Overlays:
    """`scan` and `panels` are data URLs of strips, in which slices of `height` by `width` lie one below another.

    `slices` names each, `shape` is a slice's true width over its height, and the legends have a colour for each name.
    """

    caption: str
    scan: str | None
    panels: Sequence[tuple[str, str]]
    height: int
    width: int
    shape: float
    slices: Sequence[str]
    start: int
    marks: Sequence[tuple[str, str]]
    labels: Sequence[tuple[str, str]]
    note: str


def draw_overlays(view: CaseView) -> Overlays:
    stack = _Stack(view)
    labels = sorted({*view.label_names, *np.unique(stack.shown_truth).tolist()} - {view.background, view.ignore_label})
    colours = label_colours(labels, PAGE_PALETTE)
    tints = [(*colour[:3], _TRUTH_OPACITY) for colour in colours.values()][:_MOST_LABELS]
    panels = [("Truth", as_png_url(stack.truth_strip(labels), np.vstack([_MARK_COLOURS[:_CORRECT], *tints])))]
    used = {_CORRECT, _FALSE, _MISSED}
    for title, predicted in view.predictions.items():
        strip = stack.mark_strip(predicted)
        used |= {mark for mark in (_IGNORED, _SKIPPED, _WRONG) if (strip == mark).any()}
        panels.append((title, as_png_url(strip, _MARK_COLOURS)))
    return Overlays(
        caption=view.caption,
        scan=None if view.image is None else _scan_url(stack.scan_strip(view.image)),
        panels=panels,
        height=stack.height,
        width=stack.width,
        shape=stack.shape,
        slices=[f"{'zyx'[stack.axis]} = {index}" for index in stack.shown],
        start=stack.start,
        marks=[(name, colour) for mark, (name, (colour, _)) in enumerate(_MARKS.items()) if mark in used][::-1],
        labels=page_legend(colours, view.label_names),
        note=stack.note,
    )


class _Stack:
    """A case as slices: which of them are shown, and how small."""

    def __init__(self, view: CaseView) -> None:
        self._view = view
        steps = np.array(view.spacing if view.spacing is not None else [1.0] * view.truth.ndim)
        self.axis = coarsest_axis(steps) if view.truth.ndim == 3 else 0
        self._truth = self._sliced(view.truth)
        plane = self._truth.shape[1:]
        down, across = (np.delete(steps, self.axis) if view.truth.ndim == 3 else steps) * plane
        self.shape = float(across / down)
        self.height, self.width = (min(side, _LONGEST_SIDE) for side in plane)

        errors, foreground = self._counts()
        affordable = _PIXELS_A_CASE // (self.height * self.width * (len(view.predictions) + 2))
        self._slabs = _slabs(errors + foreground, min(max(affordable, _FEWEST_SLICES), _MOST_SLICES))
        merit = errors + foreground / (foreground.max() + 1)
        self.shown = [slab.start + int(merit[slab].argmax()) for slab in self._slabs]
        self.start = int(merit[self.shown].argmax()) if merit.any() else len(self.shown) // 2
        self.shown_truth = self._truth[self.shown]

    @property
    def note(self) -> str:
        (depth, rows, columns), notes = self._truth.shape, []
        if len(self.shown) < depth:
            notes.append(f"{len(self.shown)} of {depth} slices are shown; any errors in the others are marked white.")
        if (rows, columns) != (self.height, self.width):
            notes.append(
                f"Slices are shrunk from {columns}×{rows}. A pixel is marked if any of its voxels is wrong, "
                "so errors look larger than they are."
            )
        return " ".join(notes)

    def truth_strip(self, labels: Sequence[int]) -> np.ndarray:
        """0 for the background and 1 for ignored voxels, as in the marks, and then a number for each label."""
        truth = self.shown_truth
        numbers = (_CORRECT + np.searchsorted(labels, truth) % _MOST_LABELS).astype(np.uint8)
        numbers[truth == self._view.background] = 0
        numbers[truth == self._view.ignore_label] = _IGNORED
        return np.vstack([self._shrunk(plane) for plane in numbers])

    def mark_strip(self, prediction: np.ndarray) -> np.ndarray:
        predicted, planes = self._sliced(prediction), []
        for slab, index, truth in zip(self._slabs, self.shown, self.shown_truth, strict=True):
            errors, is_background = self._errors(predicted[slab], self._truth[slab]), truth == self._view.background
            wrong = errors[index - slab.start]
            marks = ~is_background * np.uint8(_CORRECT)
            marks[truth == self._view.ignore_label] = _IGNORED
            marks[errors.any(0)] = _SKIPPED
            marks[wrong] = _WRONG
            marks[wrong & is_background] = _FALSE
            marks[wrong & (predicted[index] == self._view.background)] = _MISSED
            planes.append(self._shrunk(marks))
        return np.vstack(planes)

    def scan_strip(self, image: np.ndarray) -> np.ndarray:
        """uint8, in colour or of the first channel."""
        channels = [self._sliced(channel) for channel in image[: 3 if self._view.is_colour else 1]]
        strip = np.dstack([np.vstack([self._averaged(channel[index]) for index in self.shown]) for channel in channels])
        shades = np.interp(np.nan_to_num(strip, nan=-np.inf), grey_window([strip]), (0, 255)).astype(np.uint8)
        return shades if len(channels) == 3 else shades[..., 0]

    def _sliced(self, array: np.ndarray) -> np.ndarray:
        slices = np.moveaxis(array, self.axis, 0) if array.ndim == 3 else array[None]
        is_placed = array.ndim == 3 if self._view.is_placed is None else self._view.is_placed
        return slices[:, ::-1] if is_placed else slices

    def _errors(self, predicted: np.ndarray, truth: np.ndarray) -> np.ndarray:
        errors = predicted != truth
        return errors if self._view.ignore_label is None else errors & (truth != self._view.ignore_label)

    def _counts(self) -> tuple[np.ndarray, np.ndarray]:
        """In each slice: the errors of all predictions together, and the voxels that are not background."""
        errors = np.zeros(len(self._truth), int)
        for predicted in map(self._sliced, self._view.predictions.values()):
            errors += [np.count_nonzero(self._errors(*planes)) for planes in zip(predicted, self._truth, strict=True)]
        return errors, np.array([np.count_nonzero(plane != self._view.background) for plane in self._truth])

    def _shrunk(self, marks: np.ndarray) -> np.ndarray:
        """Each pixel takes the highest mark among its voxels, so that a lone error survives."""
        for size in (self.height, self.width):
            edges = np.arange(size + 1) * len(marks) // size
            offsets = range(math.ceil(len(marks) / size))
            marks = np.max([marks[np.minimum(edges[:-1] + offset, edges[1:] - 1)] for offset in offsets], axis=0).T
        return marks

    def _averaged(self, plane: np.ndarray) -> np.ndarray:
        picture = PIL.Image.fromarray(np.ascontiguousarray(plane, np.float32))
        return np.asarray(picture.resize((self.width, self.height), PIL.Image.Resampling.BOX))


def _slabs(content: np.ndarray, most: int) -> list[slice]:
    """Runs of slices that one slice each will stand for. If there are too many, the empty ends go first."""
    first, last = np.flatnonzero(content)[[0, -1]] if len(content) > most and content.any() else (0, len(content) - 1)
    runs = np.array_split(np.arange(first, last + 1), min(most, last + 1 - first))
    return [slice(int(run[0]), int(run[-1]) + 1) for run in runs]


def _scan_url(strip: np.ndarray) -> str:
    """JPEG's blocks would show in a small scan, which is enlarged."""
    return as_png_url(strip) if strip.size <= _MOST_LOSSLESS_PIXELS else as_jpeg_url(strip)
