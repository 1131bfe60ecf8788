"""Gaussian filtering over any features: exactly, on a permutohedral lattice, or separably on a grid."""

from densefield.filtering.backends import Backend, choose_backend
from densefield.filtering.function import gaussian_filter
from densefield.filtering.gaussian import GaussianFilter, Normalization

__all__ = ["Backend", "GaussianFilter", "Normalization", "choose_backend", "gaussian_filter"]
