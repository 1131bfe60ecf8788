import numpy as np

from densefield.reports.figures import best_cuts


def test_the_slice_with_every_label_beats_the_one_with_most_voxels():
    truth = np.zeros((8, 10, 12), int)
    truth[1] = 1
    truth[5, 2, 3], truth[5, 7, 3] = 1, 2
    assert best_cuts(truth, np.ones(3)) == [(0, 5), (2, 3)]


def test_thick_slices_are_shown_first_and_an_empty_truth_in_the_middle():
    assert best_cuts(np.zeros((8, 10, 4), int), np.array([1, 1, 5])) == [(2, 2), (0, 4)]
