"""The one gate for packages that an install may lack."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

EXTRAS = {"distributed": "cluster", "highdicom": "dicom", "timm": "timm", "xgboost": "explain", "zarr": "zarr"}


class MissingExtraError(ValueError):
    """A ValueError like the user's other mistakes, so that the command prints no traceback."""


class PartialInstallError(ModuleNotFoundError):
    """densefield was installed without its dependencies, for the layer alone."""


@contextmanager
def full_install(needed_by: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise PartialInstallError(
            f"{needed_by} needs densefield's dependencies ({error}). Add them with: pip install densefield",
            name=error.name,
        ) from error


def import_extra(package: str, needed_by: str) -> ModuleType:
    try:
        return import_module(package)
    except ImportError as error:
        # Double quotes work in every shell, Windows' too. The cause may be a package that this one needs.
        raise MissingExtraError(
            f'{needed_by} needs {package} ({error}). Install it with: pip install "densefield[{EXTRAS[package]}]"'
        ) from error
