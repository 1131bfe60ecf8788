"""Find, pair and load the cases of a data set."""

from densefield.datasets.cases import Case, Dataset
from densefield.datasets.inputs import Needs, find_cases
from densefield.datasets.layouts import open_dataset
from densefield.datasets.loading import load_case
from densefield.datasets.phantom import write_phantom_dataset
from densefield.datasets.references import pair_files

__all__ = [
    "Case",
    "Dataset",
    "Needs",
    "find_cases",
    "load_case",
    "open_dataset",
    "pair_files",
    "write_phantom_dataset",
]
