"""Show what a data set holds: a few lines, a table of cases, a page, and a contact sheet of small pictures."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageDraw
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from densefield.checking.coverage import Coverage
from densefield.checking.findings import Findings
from densefield.checking.fingerprint import Fingerprint
from densefield.checking.images import is_colour, usual_cases
from densefield.checking.labels import voxels_by_label
from densefield.datasets.cases import Case, Dataset
from densefield.images.guards import first_few
from densefield.images.image import RGB, Image, UnorientedHeader
from densefield.images.label_codes import as_label
from densefield.reports.figures import add_legend, best_cuts, evenly, label_colours, printable, save_figure
from densefield.reports.overlays import SIDES, scan_window
from densefield.reports.pages import as_jpeg_url, write_page

_MOST_LABELS_LISTED = 40

_THUMBNAIL_SIDE = 160  # pixels
_GAP = 2  # pixels between the tiles of a thumbnail
_MOST_CHANNELS_SHOWN = 4
_LABEL_OPACITY = 0.45

_MOST_CASES_ON_A_SHEET = 60
_TILES_IN_A_ROW = 12
_LONGEST_CAPTION = 36  # characters
_LONGEST_LEGEND = 12  # labels


# The summary and the table


def summarize_dataset(dataset: Dataset, findings: Findings) -> dict[str, str]:
    """Return the summary's lines by their heading. Sizes are slowest axis first, as the options of `train` are."""
    lines = {"cases": _describe_splits(dataset)}
    if dataset.reading:
        lines["read as"] = dataset.reading
    paired = [case for case in dataset.every_case if case.images and case.label]
    if paired:
        images, labels = _paths(paired[0], dataset)
        lines["pairs"] = f"{len(paired):,}, such as {first_few(images)} with {first_few(labels)}"
    if findings.cases:
        lines |= _image_lines(findings.cases, dataset)
        coverage = Coverage.of(findings.cases)
        if coverage.is_sparse:
            lines["labelled"] = coverage.describe()
        lines |= _label_lines(findings)
    if dataset.regions:
        lines["regions"] = ", ".join(f"{name} ({as_label(code)})" for code, name in dataset.regions.items())
    return lines


def case_rows(dataset: Dataset, findings: Findings) -> list[dict[str, Any]]:
    """Return a row for each case, with its problems, its size and the voxels of each label."""
    fingerprints = {case.name: case for case in findings.cases}
    problem_kinds = _problem_kinds_by_case(findings)
    rows = []
    for split, case in dataset.by_split:
        row: dict[str, Any] = {
            "case": case.name,
            "split": split,
            "subject": case.subject,
            "problems": "; ".join(problem_kinds.get(case.name, ())),
        }
        if case.name in fingerprints:
            row |= _measurements(fingerprints[case.name], findings.label_values[:_MOST_LABELS_LISTED])
        images, labels = _paths(case, dataset)
        rows.append(row | {"images": "; ".join(images), "label map": "; ".join(labels)})
    return rows


def _paths(case: Case, dataset: Dataset) -> tuple[list[str], list[str]]:
    """Return the paths of a case's images and of its labels, within the data set's folder or else as names."""

    def shortened(path: Path) -> str:
        if dataset.folder is not None and path.is_relative_to(dataset.folder):
            return path.relative_to(dataset.folder).as_posix()
        return path.name

    labels = replace(case, images=(), mask=None).files
    return [shortened(path) for path in case.images], [shortened(path) for path in labels]


def _describe_splits(dataset: Dataset) -> str:
    counts = Counter(split for split, _ in dataset.by_split)
    text = ", ".join(f"{count:,} {split}" for split, count in counts.items()) or "none"
    subjects = {case.subject for case in dataset.every_case} - {None}
    if subjects:
        noun = "subject" if len(subjects) == 1 else "subjects"
        text += f"; {len(subjects):,} {noun}"
    return text


def _image_lines(cases: Sequence[Fingerprint], dataset: Dataset) -> dict[str, str]:
    usual, channel_count = usual_cases(cases)
    lines = {}
    if dataset.channel_names:
        lines["channels"] = ", ".join(dataset.channel_names) or str(channel_count)
    elif is_colour(cases):
        lines["channels"] = ", ".join(RGB)
    else:
        lines["channels"] = str(channel_count)

    axes = ", ".join("zyx"[-len(usual[0].shape) :])
    lines["shape"] = f"{_describe_range([case.shape for case in usual])} ({axes})"
    spacings = [case.spacing for case in usual if case.spacing]
    if spacings:
        units = [case.unit for case in usual if case.unit]
        unit = f" {units[0]}" if units else ""
        lines["spacing"] = f"{_describe_range(spacings, unit)} ({axes})"
    else:
        lines["spacing"] = "not stated"
    return lines


def _label_lines(findings: Findings) -> dict[str, str]:
    values = findings.label_values
    voxels = voxels_by_label(findings.cases)
    lines = {}
    for value in values[:_MOST_LABELS_LISTED]:
        case_count = sum(value in case.structures for case in findings.cases)
        line = f"{100 * voxels[value] / voxels.total():.3g}% of voxels, in {case_count:,} case(s)"
        default_name = "background" if value == values[0] else ""
        name = findings.label_names.get(value, default_name)
        if name:
            line = f"{name}: {line}"
        lines[f"label {as_label(value)}"] = line
    if len(values) > _MOST_LABELS_LISTED:
        lines["other labels"] = f"{len(values) - _MOST_LABELS_LISTED:,}"
    return lines


def _problem_kinds_by_case(findings: Findings) -> dict[str, list[str]]:
    kinds: dict[str, list[str]] = defaultdict(list)
    for problem in findings.problems:
        for name in problem.cases:
            if problem.kind not in kinds[name]:
                kinds[name].append(problem.kind)
    return kinds


def _measurements(case: Fingerprint, label_values: Sequence[int]) -> dict[str, Any]:
    cells: dict[str, Any] = {
        "channels": len(case.minima),
        "shape": _format_sizes(case.shape),
        "spacing": _format_sizes(case.spacing or ()),
        "unit": case.unit,
    }
    if case.structures:
        voxels = voxels_by_label([case])
        for value in label_values:
            cells[f"voxels of {as_label(value)}"] = voxels[value]
    return cells


def _describe_range(sizes: Sequence[Sequence[float]], unit: str = "") -> str:
    """Describe shapes or spacings by their median, least and greatest along each axis."""
    percentiles = np.percentile(sizes, (0, 50, 100), axis=0, method="nearest").tolist()
    least, median, greatest = [_format_sizes(row) for row in percentiles]
    if least == greatest:
        return least + unit
    return f"median {median}{unit}, from {least} to {greatest}"


def _format_sizes(sizes: Sequence[float]) -> str:
    parts = []
    for size in sizes:
        if isinstance(size, float):
            parts.append(f"{size:.4g}")
        else:
            parts.append(str(size))
    return "×".join(parts)


# Thumbnails


@dataclass(frozen=True)
class Thumbnail:
    """One slice of a case, made small and with square pixels.

    Attributes:
        pictures: uint8 `(channels, y, x, 1)`, or `(1, y, x, 3)` for a colour picture.
        labels: `(y, x)`, or None if the case has no label map.
        sides: The letters of the patient's sides at the left and the right, if they are known.
    """

    pictures: np.ndarray
    labels: np.ndarray | None
    sides: str = ""

    def draw(self, colours: Mapping[int, np.ndarray]) -> np.ndarray:
        """Return a row of RGB tiles: the first channel, then each channel under the labels, to show misplaced ones."""
        tiles = np.broadcast_to(self.pictures, (*self.pictures.shape[:3], 3))
        if self.labels is not None:
            tinted = tiles.astype(np.float32)
            for value, colour in colours.items():
                inside = self.labels == value
                tinted[:, inside] += _LABEL_OPACITY * (255 * colour[:3] - tinted[:, inside])
            tiles = np.concatenate([tiles[:1], tinted.astype(np.uint8)])
        with_gaps = np.pad(tiles, ((0, 0), (0, 0), (0, _GAP), (0, 0)), constant_values=255)
        row = PIL.Image.fromarray(np.hstack(list(with_gaps))[:, :-_GAP])
        _, height, width, _ = tiles.shape
        for letter, x, anchor in zip(self.sides, (_GAP, width - _GAP), ("lm", "rm"), strict=False):
            PIL.ImageDraw.Draw(row).text(
                (x, height / 2), letter, "white", anchor=anchor, stroke_width=1, stroke_fill="black"
            )
        return np.asarray(row)


def cut_thumbnail(image: Image, labels: Image | None) -> Thumbnail:
    """Make the thumbnail of a case that is oriented for a model. A volume is cut where its labels show best."""
    channels = image.data[:_MOST_CHANNELS_SHOWN]
    spacing = np.array(image.spacing or (1.0,) * (channels.ndim - 1))
    if labels:
        label_map = labels.data[0]
    else:
        label_map = np.zeros(channels.shape[1:], np.uint8)

    sides = ""
    if channels.ndim == 4:
        axis, index = best_cuts(label_map, spacing)[0]
        if not isinstance(image.header, UnorientedHeader):
            sides = SIDES[axis]
        channels = channels.take(index, axis + 1)
        label_map = label_map.take(index, axis)
        spacing = np.delete(spacing, axis)
    if not isinstance(image.header, UnorientedHeader):
        # Anterior or superior goes to the top.
        channels = channels[:, ::-1]
        label_map = label_map[::-1]

    extent = spacing * channels.shape[1:]
    height, width = np.maximum(1, np.rint(_THUMBNAIL_SIDE * extent / extent.max())).astype(int).tolist()
    pictures = _resize_channels(channels, height, width, label_map != 0, is_rgb=image.channel_names == RGB)
    if not labels:
        return Thumbnail(pictures, None, sides)
    rows = _nearest_indices(label_map.shape[0], height)
    columns = _nearest_indices(label_map.shape[1], width)
    return Thumbnail(pictures, label_map[np.ix_(rows, columns)], sides)


def _resize_channels(
    channels: np.ndarray, height: int, width: int, is_labelled: np.ndarray, *, is_rgb: bool
) -> np.ndarray:
    """Return `Thumbnail.pictures` for a slice, each picture with a grey window of its own."""
    planes = []
    for channel in channels:
        plane = PIL.Image.fromarray(np.ascontiguousarray(channel))
        planes.append(np.asarray(plane.resize((width, height))))
    if is_rgb:
        pictures = [np.stack(planes, axis=-1)]
    else:
        pictures = [plane[..., None] for plane in planes]
    windowed = []
    for picture, channel in zip(pictures, channels, strict=False):
        windowed.append(np.interp(picture, scan_window(picture, channel[is_labelled]), (0, 255)))
    return np.array(windowed, np.uint8)


def _nearest_indices(old_size: int, new_size: int) -> np.ndarray:
    return ((np.arange(new_size) + 0.5) * old_size / new_size).astype(int)


# The page and the contact sheet


def write_dataset_page(
    path: Path,
    name: str,
    findings: Findings,
    summary: Mapping[str, str],
    rows: Sequence[Mapping[str, Any]],
    thumbnails: Mapping[str, Thumbnail],
) -> None:
    colours = label_colours(findings.label_values[1:])
    problems_by_case = {row["case"]: row["problems"] for row in rows}
    pictures = []
    for case_name, thumbnail in thumbnails.items():
        pictures.append((case_name, as_jpeg_url(thumbnail.draw(colours)), problems_by_case[case_name]))
    write_page(
        path,
        "check.html",
        title=f"Check of {name}",
        errors=[problem for problem in findings.problems if problem.is_error],
        warnings=[problem for problem in findings.problems if not problem.is_error],
        summary=summary,
        swatches={f"label {as_label(value)}": to_hex(tuple(colour)) for value, colour in colours.items()},
        pictures=pictures,
        case_count=len(rows),
    )


def write_contact_sheet(
    path: Path, thumbnails: Mapping[str, Thumbnail], label_values: Sequence[int], label_names: Mapping[int, str]
) -> None:
    """Save one picture of many thumbnails. `label_values` start with the background, which is not tinted."""
    colours = label_colours(label_values[1:])
    names = evenly(list(thumbnails), _MOST_CASES_ON_A_SHEET)
    tiles_per_case = 1 + max((len(thumbnails[name].pictures) for name in names), default=1)
    columns = max(1, min(len(names), _TILES_IN_A_ROW // tiles_per_case))
    rows = max(1, math.ceil(len(names) / columns))

    figure = Figure(figsize=(max(6, 1.3 * tiles_per_case * columns), 1.55 * rows + 0.8), layout="constrained")
    figure.suptitle(f"{len(names)} case(s): the first channel, then each channel under the labels", fontsize=10)
    panels = figure.subplots(rows, columns, squeeze=False).ravel()
    for panel in panels:
        panel.set_axis_off()
    for panel, name in zip(panels, names, strict=False):
        panel.imshow(thumbnails[name].draw(colours))
        panel.set_title(printable(name, _LONGEST_CAPTION), fontsize=8, parse_math=False)
    legend_colours = colours if len(colours) <= _LONGEST_LEGEND else {}
    add_legend(figure, legend_colours, label_names)
    save_figure(path, figure)
