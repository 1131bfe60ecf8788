"""Numbers lattice vertices by sorting their keys, on any device."""

import torch
from torch import Tensor


class KeyIndex:
    """Numbers the distinct rows of (P, W) keys from 1, and looks rows up.

    Sorting takes one word at a time: each word's rank is folded into the rank of the words before it.
    """

    def __init__(self, keys: Tensor) -> None:
        self._first_words, rank = keys[:, 0].unique(return_inverse=True)
        self._later: list[tuple[Tensor, Tensor]] = []
        distinct = self._first_words
        for word in keys.T[1:]:
            words, word_rank = word.unique(return_inverse=True)
            distinct, rank = (rank * len(words) + word_rank).unique(return_inverse=True)
            self._later.append((words, distinct))
        self.vertex_of_row = rank + 1
        self.keys = keys.new_empty(len(distinct), keys.shape[1])
        self.keys[rank] = keys

    def find(self, keys: Tensor) -> Tensor:
        """Each row's vertex, or 0 where there is none."""
        rank, found = _search(self._first_words, keys[:, 0])
        for word, (words, prefixes) in zip(keys.T[1:], self._later, strict=True):
            word_rank, word_found = _search(words, word)
            rank, prefix_found = _search(prefixes, rank * len(words) + word_rank)
            found &= word_found & prefix_found
        return (rank + 1) * found


def _search(ordered: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    place = torch.searchsorted(ordered, wanted.contiguous()).clamp(max=len(ordered) - 1)
    return place, ordered[place] == wanted
