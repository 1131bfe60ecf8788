"""The engine uses freed memory again, but never memory that something still holds."""

import numpy as np
import pytest
import torch

from densefield.engine.memory import _Loan, aligned_empty

LENGTH = 2**20


@pytest.fixture(autouse=True)
def _nothing_spare(monkeypatch):
    monkeypatch.setattr(_Loan, "_spare", {})


def spare_bytes():
    return sum(len(memory) for memory in _Loan._spare.values())


@pytest.mark.parametrize("view", [lambda array: array[5:].reshape(-1, 1).T, torch.from_numpy, memoryview])
def test_memory_serves_again_once_its_last_view_is_gone(view):
    array = aligned_empty((LENGTH,), np.float32)
    address, holder = array.ctypes.data, view(array)
    del array
    other = aligned_empty((LENGTH,), np.float32)
    assert other.ctypes.data != address
    del holder
    assert aligned_empty((LENGTH - 100,), np.int32).ctypes.data == address


def test_spare_memory_is_limited_and_gives_way_to_another_size(monkeypatch):
    monkeypatch.setattr(_Loan, "_MOST_BYTES", 3.5 * LENGTH)
    arrays = [aligned_empty((LENGTH,), np.uint8) for _ in range(6)]
    arrays.clear()
    assert spare_bytes() // LENGTH == 3
    arrays.append(aligned_empty((2 * LENGTH,), np.uint8))
    assert spare_bytes() // LENGTH == 1


def test_many_small_blocks_are_not_all_kept():
    arrays = [aligned_empty((LENGTH // 4,), np.uint8) for _ in range(200)]
    arrays.clear()
    assert len(_Loan._spare) == 64
