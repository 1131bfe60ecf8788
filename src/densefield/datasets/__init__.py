"""Find, pair and load the cases of a data set.

`layouts` lists the cases by their files' names, and leaves a missing file for whoever needs it to report. `grouping`
finds their subjects, and `loading` puts a case's files on one grid. `background` and `label_values` judge label maps
here, below both `checking` and `evaluation`, so that training and scoring follow the same rules.
"""

from densefield.datasets.phantom import write_phantom_dataset

__all__ = ["write_phantom_dataset"]
