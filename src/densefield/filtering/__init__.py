"""Gaussian filtering over any features: exactly, on a permutohedral lattice, or separably on a grid.

A back end provides an `Operator`, which multiplies values by K or its transpose. `GaussianFilter` builds normalisation,
masking and gradients on that, the same for all. A lattice is built once in a forward pass, for the normaliser and every
iteration, and reaches the backward pass as plain tensors, its `Tables`.

`exact` is the reference for `lattice`, in plain torch, which is in turn the reference for `cpu` and `triton`.
"""
