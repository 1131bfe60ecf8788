"""Check that label slices agree on what their indices mean."""

from pathlib import Path

import numpy as np

from densefield.images.image import Colour, Image


class SharedPalette:
    """Drawing programs may build each file's palette anew from the colours in it, which renumbers the labels."""

    def __init__(self) -> None:
        self.colours: dict[int, Colour] = {}
        self._first_use: dict[int, Path] = {}

    def add(self, image: Image, path: Path) -> None:
        if not image.palette:
            return
        used = [index for index in np.unique(image.data).tolist() if index in image.palette]
        for index in used:
            colour = image.palette[index]
            for known, source in self._first_use.items():
                is_recoloured = known == index and self.colours[known] != colour
                # One palette may well give two labels the same colour.
                is_renumbered = self.colours[known] == colour and image.palette.get(known) != colour
                if is_recoloured or is_renumbered:
                    raise ValueError(
                        f"{path} gives the colour {colour} the index {index}, but {source.name} gives "
                        f"{self.colours[known]} the index {known}, so their labels do not mean the same. "
                        "Save all slices with one palette, or as grey images of the label values."
                    )
        self.colours = {**image.palette, **self.colours} | {index: image.palette[index] for index in used}
        self._first_use = dict.fromkeys(used, path) | self._first_use
