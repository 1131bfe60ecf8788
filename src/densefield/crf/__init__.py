"""The fully connected CRF as a torch layer."""

from densefield.crf.kernel import Kernel
from densefield.crf.layer import DenseCRF

__all__ = ["DenseCRF", "Kernel"]
