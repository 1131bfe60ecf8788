"""The fully connected CRF as a torch layer."""

from densefield.crf.kernel import Kernel
from densefield.crf.layer import Compatibility, DenseCRF, Weights

__all__ = ["Compatibility", "DenseCRF", "Kernel", "Weights"]
