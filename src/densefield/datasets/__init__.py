"""Find, pair and load the cases of a data set."""

from densefield.datasets.cases import Case, Dataset, load_case
from densefield.datasets.inputs import find_cases, known_classes, pair_files
from densefield.datasets.layouts import open_dataset
from densefield.datasets.phantom import write_phantom_dataset

__all__ = [
    "Case",
    "Dataset",
    "find_cases",
    "known_classes",
    "load_case",
    "open_dataset",
    "pair_files",
    "write_phantom_dataset",
]
