"""pydensecrf's interface on densefield's engine: `from densefield.pydensecrf import densecrf, utils`.

It builds pydensecrf's own lattice, rounded as that is on x86-64, so Q is pydensecrf's but for rounding and these:

- pydensecrf pads the points to a multiple of four with phantom ones at the origin. Without those, Q can differ
  slightly for other counts.
- With many labels, those that are nowhere likely may get no message: see `_classes_to_filter` in the engine's `potts`.
- A step turns a probability below about 2e-22 into zero.

Arrays may have any real dtype and memory layout. Input that could only give a wrong result is a `ValueError`.
"""

from densefield.pydensecrf import densecrf, eigen, utils

__all__ = ["densecrf", "eigen", "utils"]
