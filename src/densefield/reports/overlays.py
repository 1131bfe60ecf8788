"""A case's errors marked over its scan, as strips of slices that a page shows one at a time."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import PIL.Image
from matplotlib.colors import to_rgba_array

from densefield.preprocessing.hounsfield import looks_like_ct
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
_BACKGROUND, _IGNORED, _CORRECT, _SKIPPED, _WRONG, _FALSE, _MISSED = range(len(_MARKS))
_MARK_COLOURS = to_rgba_array(list(_MARKS.values()))
_TRUTH_OPACITY = 0.65
_MOST_LABELS = 254

SIDES = ("LR", "LR", "PA")  # by the axis across the slices, in the canonical orientation
_SOFT_TISSUE_WINDOW = (-160, 240)
_CT_SAMPLE = 2**16

_LONGEST_SIDE = 320  # a phone shows as many pixels
_FEWEST_SLICES = 8
_MOST_SLICES = 48
_PIXELS_A_CASE = 20_000_000
_MOST_LOSSLESS_PIXELS = 300_000


@dataclass(frozen=True, kw_only=True)
class CaseView:
    """`image` is (C, *S), turned by `for_model`. `truth`, and each prediction under its title, are (*S) label codes.

    `is_placed` says that the rows run towards anterior or superior, which then goes to the top. By default a
    volume's are taken to, and a 2D image's are not. A volume that is known to be placed has its sides marked.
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
    truth_title: str = "Truth"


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
    sides: str  # the letters of the patient's sides at the left and the right, if they are known


def draw_overlays(view: CaseView) -> Overlays:
    stack = _SliceStack(view)
    present = {*view.label_names, *np.unique(stack.shown_truth).tolist()}
    labels = sorted(present - {view.background, view.ignore_label})
    colours = label_colours(labels, PAGE_PALETTE)
    tints = [(*colour[:3], _TRUTH_OPACITY) for colour in colours.values()]
    truth_palette = np.vstack([_MARK_COLOURS[:_CORRECT], *tints[:_MOST_LABELS]])
    panels = [(view.truth_title, as_png_url(stack.truth_strip(labels), truth_palette))]

    used_marks = set()
    for title, predicted in view.predictions.items():
        strip = stack.mark_strip(predicted)
        used_marks |= {_CORRECT, _FALSE, _MISSED}
        used_marks |= {mark for mark in (_IGNORED, _SKIPPED, _WRONG) if (strip == mark).any()}
        panels.append((title, as_png_url(strip, _MARK_COLOURS)))
    mark_legend = [(name, colour) for name, (colour, _) in _MARKS.items()]

    scan = None
    if view.image is not None:
        scan = _scan_url(stack.scan_strip(view.image))
    return Overlays(
        caption=view.caption,
        scan=scan,
        panels=panels,
        height=stack.height,
        width=stack.width,
        shape=stack.shape,
        slices=[f"{'zyx'[stack.axis]} = {index}" for index in stack.shown],
        start=stack.start,
        marks=[mark_legend[mark] for mark in sorted(used_marks, reverse=True)],
        labels=page_legend(colours, view.label_names),
        note=stack.note,
        sides=SIDES[stack.axis] if view.is_placed and view.truth.ndim == 3 else "",
    )


def scan_window(picture: np.ndarray, labelled: np.ndarray) -> tuple[float, float]:
    """CT gets the soft tissue's window, widened to hold the `labelled` intensities, such as those of bone or lung."""
    values = picture.ravel()[:: picture.size // _CT_SAMPLE + 1]
    if not looks_like_ct(np.sort(values)):
        return grey_window([picture])
    low, high = _SOFT_TISSUE_WINDOW
    if labelled.size:
        darkest, brightest = np.percentile(labelled, (10, 90))
        return min(low, darkest), max(high, brightest)
    return low, high


class _SliceStack:
    """A case as slices: which of them are shown, and how small."""

    def __init__(self, view: CaseView) -> None:
        self._view = view
        voxel_size = np.ones(view.truth.ndim)
        if view.spacing is not None:
            voxel_size = np.array(view.spacing)
        self.axis = 0
        if view.truth.ndim == 3:
            self.axis = coarsest_axis(voxel_size)
            voxel_size = np.delete(voxel_size, self.axis)
        self._truth = self._sliced(view.truth)
        _, rows, columns = self._truth.shape
        true_height, true_width = voxel_size * (rows, columns)
        self.shape = float(true_width / true_height)
        self.height = min(rows, _LONGEST_SIDE)
        self.width = min(columns, _LONGEST_SIDE)

        errors, foreground = self._counts()
        panels = len(view.predictions) + 2  # with the scan and the truth
        affordable = _PIXELS_A_CASE // (self.height * self.width * panels)
        most_slices = min(max(affordable, _FEWEST_SLICES), _MOST_SLICES)
        self._slabs = _slabs(errors + foreground, most_slices)
        # The foreground only breaks ties between slices with equally many errors.
        merit = errors + foreground / (foreground.max() + 1)
        self.shown = [slab.start + int(merit[slab].argmax()) for slab in self._slabs]
        self.shown_truth = self._truth[self.shown]
        if merit.any():
            self.start = int(merit[self.shown].argmax())
        else:
            self.start = len(self.shown) // 2

    @property
    def note(self) -> str:
        depth, rows, columns = self._truth.shape
        marks_errors = bool(self._view.predictions)
        notes = []
        if len(self.shown) < depth:
            shown = f"{len(self.shown)} of {depth} slices are shown"
            if marks_errors:
                shown += "; any errors in the others are marked white"
            notes.append(f"{shown}.")
        if marks_errors and (rows, columns) != (self.height, self.width):
            notes.append(
                f"Slices are shrunk from {columns}×{rows}. A pixel is marked if any of its voxels is wrong, "
                "so errors look larger than they are."
            )
        return " ".join(notes)

    def truth_strip(self, labels: Sequence[int]) -> np.ndarray:
        """0 for the background and 1 for ignored voxels, as in the marks, and then a number for each label."""
        truth = self.shown_truth
        numbers = (_CORRECT + np.searchsorted(labels, truth) % _MOST_LABELS).astype(np.uint8)
        numbers[truth == self._view.background] = _BACKGROUND
        numbers[truth == self._view.ignore_label] = _IGNORED
        return np.vstack([self._shrunk(plane) for plane in numbers])

    def mark_strip(self, prediction: np.ndarray) -> np.ndarray:
        predicted = self._sliced(prediction)
        planes = []
        for slab, index, truth in zip(self._slabs, self.shown, self.shown_truth, strict=True):
            errors = self._errors(predicted[slab], self._truth[slab])
            is_wrong = errors[index - slab.start]
            is_background = truth == self._view.background
            marks = np.where(is_background, np.uint8(_BACKGROUND), np.uint8(_CORRECT))
            marks[truth == self._view.ignore_label] = _IGNORED
            marks[errors.any(0)] = _SKIPPED
            marks[is_wrong] = _WRONG
            marks[is_wrong & is_background] = _FALSE
            marks[is_wrong & (predicted[index] == self._view.background)] = _MISSED
            planes.append(self._shrunk(marks))
        return np.vstack(planes)

    def scan_strip(self, image: np.ndarray) -> np.ndarray:
        """The scan as uint8, in colour or else of its first channel."""
        channel_count = 3 if self._view.is_colour else 1
        channel_strips = []
        for channel in image[:channel_count]:
            slices = self._sliced(channel)
            channel_strips.append(np.vstack([self._averaged(slices[index]) for index in self.shown]))
        strip = np.dstack(channel_strips)
        is_labelled = (self.shown_truth != self._view.background) & (self.shown_truth != self._view.ignore_label)
        window = scan_window(strip, self._sliced(image[0])[self.shown][is_labelled])
        shades = np.interp(np.nan_to_num(strip, nan=-np.inf), window, (0, 255)).astype(np.uint8)
        if len(channel_strips) == 3:
            return shades
        return shades[..., 0]

    def _sliced(self, array: np.ndarray) -> np.ndarray:
        """The array as (slices, rows, columns), the way up that a page shows it."""
        is_volume = array.ndim == 3
        if is_volume:
            slices = np.moveaxis(array, self.axis, 0)
        else:
            slices = array[None]
        is_placed = self._view.is_placed
        if is_placed is None:
            is_placed = is_volume
        if is_placed:
            return slices[:, ::-1]
        return slices

    def _errors(self, predicted: np.ndarray, truth: np.ndarray) -> np.ndarray:
        errors = predicted != truth
        if self._view.ignore_label is not None:
            errors &= truth != self._view.ignore_label
        return errors

    def _counts(self) -> tuple[np.ndarray, np.ndarray]:
        """In each slice: the errors of all predictions together, and the voxels that are not background."""
        errors = np.zeros(len(self._truth), int)
        for prediction in self._view.predictions.values():
            for index, plane in enumerate(self._sliced(prediction)):
                errors[index] += np.count_nonzero(self._errors(plane, self._truth[index]))
        foreground = np.array([np.count_nonzero(plane != self._view.background) for plane in self._truth])
        return errors, foreground

    def _shrunk(self, marks: np.ndarray) -> np.ndarray:
        """Each pixel takes the highest mark among its voxels, so that a lone error survives."""
        # The first pass shrinks the rows. It ends with a transpose, so the second shrinks the columns.
        for size in (self.height, self.width):
            edges = np.arange(size + 1) * len(marks) // size
            first_rows = edges[:-1]
            last_rows = edges[1:] - 1
            offsets = range(math.ceil(len(marks) / size))
            rows = [marks[np.minimum(first_rows + offset, last_rows)] for offset in offsets]
            marks = np.max(rows, axis=0).T
        return marks

    def _averaged(self, plane: np.ndarray) -> np.ndarray:
        picture = PIL.Image.fromarray(np.ascontiguousarray(plane, np.float32))
        return np.asarray(picture.resize((self.width, self.height), PIL.Image.Resampling.BOX))


def _slabs(content: np.ndarray, most: int) -> list[slice]:
    """Runs of slices that one slice each will stand for. If there are too many, the empty ends go first."""
    indices = np.arange(len(content))
    if len(content) > most and content.any():
        occupied = np.flatnonzero(content)
        indices = indices[occupied[0] : occupied[-1] + 1]
    runs = np.array_split(indices, min(most, len(indices)))
    return [slice(int(run[0]), int(run[-1]) + 1) for run in runs]


def _scan_url(strip: np.ndarray) -> str:
    if strip.size <= _MOST_LOSSLESS_PIXELS:  # a small scan is enlarged, and JPEG's blocks would show
        return as_png_url(strip)
    return as_jpeg_url(strip)
