"""The CPU engine: the Gaussian filters and mean-field inference on NumPy arrays. Nothing here imports torch.

The layer hands it the memory of its tensors, in `filtering/cpu.py` and `crf/cpu.py`. The drop-in, `refine`, `tune`
and `propagate` call it directly. From the bottom up:

- `keys` places points on the permutohedral lattice, and gives each vertex an integer key. `kernels.bitmap` numbers
  the vertices where the keys are dense enough, and `kernels.hashing` does so otherwise.
- `lattice` multiplies values by the Gaussian over any features, by splat, blur and slice. `grid` does so for position
  alone, which is separable. `normalization` turns either into a filter.
- `mean_field` iterates with those filters. `potts` is a second loop, for the drop-in with many labels.

Memory traffic limits the speed, so the kernels fuse their steps, use explicit SIMD vectors and prefetch their streams.

There are no locks: each part of the points splats into rows of its own, which are then added in a fixed order. So the
same number of threads gives the same bits. Another number divides the points otherwise, and can change the last bits.

Numba compiles a kernel on first use, and again for another dtype or longer keys, but not for another size or number of
channels. An edit to any module in `kernels`, to `keys` or to `pair_sample` compiles them all again.
"""
