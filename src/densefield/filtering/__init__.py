"""Gaussian filtering over any features: exactly, on a permutohedral lattice, or separably on a grid."""
