"""Which labels touch each other, and over how many voxel faces."""

from collections import Counter, defaultdict

import numpy as np


def count_contacts(labels: np.ndarray) -> list[dict[int, Counter[int]]]:
    """For each axis and each label, count the faces across that axis that it shares with every other label.

    >>> across_rows, across_columns = count_contacts(np.array([[0, 1, 0], [0, 2, 0]]))
    >>> across_rows[1], across_columns[1]
    (Counter({2: 1}), Counter({0: 2}))
    """
    contacts_by_axis: list[dict[int, Counter[int]]] = []
    for axis in range(labels.ndim):
        before = labels[*[slice(None)] * axis, :-1]
        after = labels[*[slice(None)] * axis, 1:]
        differs = before != after
        before = before[differs]
        after = after[differs]

        contacts: dict[int, Counter[int]] = defaultdict(Counter)
        for value in np.unique(before).tolist():
            neighbours, counts = np.unique(after[before == value], return_counts=True)
            for neighbour, faces in zip(neighbours.tolist(), counts.tolist(), strict=True):
                contacts[value][neighbour] += faces
                contacts[neighbour][value] += faces
        contacts_by_axis.append(contacts)
    return contacts_by_axis
