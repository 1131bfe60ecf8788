"""Small pictures of many cases, with their labels drawn over each channel."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import PIL.Image
from matplotlib.figure import Figure

from densefield.images.image import RGB, Image, UnorientedHeader
from densefield.reports.figures import add_legend, best_cuts, evenly, grey_window, label_colours, printable, save_figure

_SIDE, _GAP = 160, 2  # pixels
_MOST_CHANNELS = 4
_OPACITY = 0.45
_MOST_ON_A_SHEET, _TILES_IN_A_ROW = 60, 12
_LONGEST_CAPTION, _LONGEST_LEGEND = 36, 12


@dataclass(frozen=True)
class Thumbnail:
    """`pictures` are uint8 (channels, y, x, 1 or 3) and `labels` (y, x), of one slice, with square pixels."""

    pictures: np.ndarray
    labels: np.ndarray | None

    def drawn(self, colours: Mapping[int, np.ndarray]) -> np.ndarray:
        """The first channel as it is, then each channel under the labels, where a misplaced one shows."""
        plain = np.broadcast_to(self.pictures, (*self.pictures.shape[:3], 3))
        tinted = plain.astype(np.float32)
        for value, colour in colours.items() if self.labels is not None else ():
            tinted[:, self.labels == value] += _OPACITY * (255 * colour[:3] - tinted[:, self.labels == value])
        tiles = plain if self.labels is None else np.concatenate([plain[:1], tinted.astype(np.uint8)])
        return np.hstack(list(np.pad(tiles, ((0, 0), (0, 0), (0, _GAP), (0, 0)), constant_values=255)))[:, :-_GAP]


def cut_thumbnail(image: Image, labels: Image | None) -> Thumbnail:
    """Of canonical images. A volume is cut where its labels show best."""
    data, marks = image.data[:_MOST_CHANNELS], labels.data[0] if labels else None
    steps = np.array(image.spacing or (1.0,) * (data.ndim - 1))
    if data.ndim == 4:
        axis, index = best_cuts(np.zeros(data.shape[1:], np.uint8) if marks is None else marks, steps)[0]
        data, steps = data.take(index, axis + 1), np.delete(steps, axis)
        marks = None if marks is None else marks.take(index, axis)
    if not isinstance(image.header, UnorientedHeader):  # anterior or superior goes to the top
        data, marks = data[:, ::-1], None if marks is None else marks[::-1]
    extent = steps * data.shape[1:]
    height, width = np.maximum(1, np.rint(_SIDE * extent / extent.max())).astype(int).tolist()
    small = np.stack(
        [np.asarray(PIL.Image.fromarray(np.ascontiguousarray(plane)).resize((width, height))) for plane in data]
    )
    pictures = np.moveaxis(small, 0, -1)[None] if image.channel_names == RGB else small[..., None]
    shades = [np.interp(picture, grey_window([picture]), (0, 255)) for picture in pictures]
    if marks is not None:
        rows, columns = (
            ((np.arange(new) + 0.5) * old / new).astype(int)
            for new, old in zip((height, width), marks.shape, strict=True)
        )
        marks = marks[np.ix_(rows, columns)]
    return Thumbnail(np.array(shades, np.uint8), marks)


def write_contact_sheet(
    path: Path, thumbnails: Mapping[str, Thumbnail], label_values: Sequence[int], label_names: Mapping[int, str]
) -> None:
    """`label_values` start with the background, which stays clear."""
    colours, names = label_colours(label_values[1:]), evenly(list(thumbnails), _MOST_ON_A_SHEET)
    tiles = 1 + max((len(thumbnails[name].pictures) for name in names), default=1)
    columns = max(1, min(len(names), _TILES_IN_A_ROW // tiles))
    rows = max(1, math.ceil(len(names) / columns))
    figure = Figure(figsize=(max(6, 1.3 * tiles * columns), 1.55 * rows + 0.8), layout="constrained")
    figure.suptitle(f"{len(names)} case(s): the first channel, then each channel under the labels", fontsize=10)
    panels = figure.subplots(rows, columns, squeeze=False).ravel()
    for panel in panels:
        panel.set_axis_off()
    for panel, name in zip(panels, names, strict=False):
        panel.imshow(thumbnails[name].drawn(colours))
        panel.set_title(printable(name, _LONGEST_CAPTION), fontsize=8, parse_math=False)
    add_legend(figure, colours if len(colours) <= _LONGEST_LEGEND else {}, label_names)
    save_figure(path, figure)
