"""Segment 2D and 3D images with a CNN and a fully connected CRF, trained together."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from densefield.exported import register_when_needed
from densefield.extras import full_install

if TYPE_CHECKING:
    from densefield.checking.check import check
    from densefield.comparison.compare import compare
    from densefield.crf.kernel import Kernel
    from densefield.crf.layer import DenseCRF
    from densefield.crf.loss import CRFLoss
    from densefield.evaluation.evaluate import evaluate
    from densefield.filtering.function import gaussian_filter
    from densefield.images.files import read_image, write_image
    from densefield.images.image import Image
    from densefield.model.model import Model, load
    from densefield.networks.loss import segmentation_loss
    from densefield.networks.network import Network
    from densefield.networks.with_crf import WithCRF
    from densefield.prediction.predict import predict
    from densefield.propagation.propagate import Propagator, propagate
    from densefield.propagation.propagate_files import propagate_files
    from densefield.refinement.refine import refine
    from densefield.refinement.refine_files import refine_files
    from densefield.simulation.simulate import simulate
    from densefield.training.fit import fit
    from densefield.training.train import train
    from densefield.tuning.tune import tune

# Imported on first use, so that `--help` does not load torch and the layer loads no file reader.
_MODULE_OF = {
    "CRFLoss": "crf.loss",
    "DenseCRF": "crf.layer",
    "Image": "images.image",
    "Kernel": "crf.kernel",
    "Model": "model.model",
    "Network": "networks.network",
    "Propagator": "propagation.propagate",
    "WithCRF": "networks.with_crf",
    "check": "checking.check",
    "compare": "comparison.compare",
    "evaluate": "evaluation.evaluate",
    "fit": "training.fit",
    "gaussian_filter": "filtering.function",
    "load": "model.model",
    "predict": "prediction.predict",
    "propagate": "propagation.propagate",
    "propagate_files": "propagation.propagate_files",
    "read_image": "images.files",
    "refine": "refinement.refine",
    "refine_files": "refinement.refine_files",
    "segmentation_loss": "networks.loss",
    "simulate": "simulation.simulate",
    "train": "training.train",
    "tune": "tuning.tune",
    "write_image": "images.files",
}

__all__ = [
    "CRFLoss",
    "DenseCRF",
    "Image",
    "Kernel",
    "Model",
    "Network",
    "Propagator",
    "WithCRF",
    "check",
    "compare",
    "evaluate",
    "fit",
    "gaussian_filter",
    "load",
    "predict",
    "propagate",
    "propagate_files",
    "read_image",
    "refine",
    "refine_files",
    "segmentation_loss",
    "simulate",
    "train",
    "tune",
    "write_image",
]

register_when_needed()


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("densefield")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'densefield' has no attribute {name!r}")
    with full_install(f"densefield.{name}"):
        module = import_module(f"densefield.{_MODULE_OF[name]}")
        return getattr(module, name)


def __dir__() -> list[str]:
    return __all__
