"""pydensecrf's interface on densefield's engine: `from densefield.pydensecrf import densecrf, utils`."""

from densefield.pydensecrf import densecrf, eigen, utils

__all__ = ["densecrf", "eigen", "utils"]
