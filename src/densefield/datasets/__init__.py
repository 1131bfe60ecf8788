"""Find, pair and load the cases of a data set."""

from densefield.datasets.phantom import write_phantom_dataset

__all__ = ["write_phantom_dataset"]
