"""Segment 2D and 3D images with a CNN and a fully connected CRF, trained together."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from densefield.extras import full_install

if TYPE_CHECKING:
    from densefield.crf.kernel import Kernel
    from densefield.crf.layer import DenseCRF
    from densefield.filtering.function import gaussian_filter
    from densefield.images.files import read_image
    from densefield.networks.loss import segmentation_loss
    from densefield.networks.network import Network
    from densefield.networks.with_crf import WithCRF
    from densefield.saved.folder import load
    from densefield.workflows.check import check
    from densefield.workflows.compare import compare
    from densefield.workflows.evaluate import evaluate
    from densefield.workflows.predict import predict
    from densefield.workflows.refine import refine
    from densefield.workflows.refine_files import refine_files
    from densefield.workflows.simulate import simulate
    from densefield.workflows.train import train
    from densefield.workflows.tune import tune

# Imported on first use, so that `--help` does not load torch and the layer loads no file reader.
_HOMES = {
    "DenseCRF": "crf.layer",
    "Kernel": "crf.kernel",
    "Network": "networks.network",
    "WithCRF": "networks.with_crf",
    "check": "workflows.check",
    "compare": "workflows.compare",
    "evaluate": "workflows.evaluate",
    "gaussian_filter": "filtering.function",
    "load": "saved.folder",
    "predict": "workflows.predict",
    "read_image": "images.files",
    "refine": "workflows.refine",
    "refine_files": "workflows.refine_files",
    "segmentation_loss": "networks.loss",
    "simulate": "workflows.simulate",
    "train": "workflows.train",
    "tune": "workflows.tune",
}

__all__ = [
    "DenseCRF",
    "Kernel",
    "Network",
    "WithCRF",
    "check",
    "compare",
    "evaluate",
    "gaussian_filter",
    "load",
    "predict",
    "read_image",
    "refine",
    "refine_files",
    "segmentation_loss",
    "simulate",
    "train",
    "tune",
]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("densefield")
    if name not in _HOMES:
        raise AttributeError(f"module 'densefield' has no attribute {name!r}")
    with full_install(f"densefield.{name}"):
        return getattr(import_module(f"densefield.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
