"""The GPU back end. No kernel uses atomics, so results repeat to the bit and Triton's interpreter is a fair test.

With D features a voxel has D+1 corners on the lattice. Every launch covers the whole batch.

1. `embedding` finds each voxel's corners and weights, in float64, which is slow on consumer cards.
2. `vertices` sorts the corners' keys with torch, and finds neighbours by binary search. The sort sets the peak memory.
3. `splat` sums each vertex's corners, `blur` makes a pass along each axis, and `slicing` reads the result back.

`grid` is the kernel over position alone. The softmax and the mixing of classes are torch's, so the mixing rounds to
TF32 if the program allows that.

At usual sizes the time is the host's, which launches the kernels, so launches and waits are what to save. Building a
lattice waits for the features' range and for the number of vertices, and more often with keys of several words.

Kernels compile for the dtype, the number of features and the width of the keys, but not for the size of the image or
the batch, or the number of classes.
"""
