"""The GPU back end. No kernel uses atomics, so results repeat to the bit and Triton's interpreter is a fair test."""

from densefield.filtering.triton.grid import TritonGrid
from densefield.filtering.triton.lattice import TritonLattice
from densefield.filtering.triton.runtime import check_device

__all__ = ["TritonGrid", "TritonLattice", "check_device"]
