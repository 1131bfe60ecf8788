import numpy as np

from densefield.metrics.components import keep_largest_components


def test_each_label_keeps_its_own_largest_component():
    labels = np.array([[1, 5, 5, 1, 5, 2], [5, 1, 5, 5, 5, 5], [5, 5, 5, 2, 2, 5]])
    kept = keep_largest_components(labels, [1, 2, 3], background=5)
    assert kept.tolist() == [[1, 5, 5, 5, 5, 5], [5, 1, 5, 5, 5, 5], [5, 5, 5, 2, 2, 5]]
    assert labels[0, 3] == 1
