"""The one gate for packages that a plain install lacks."""

from importlib import import_module
from types import ModuleType

EXTRAS = {"distributed": "cluster", "timm": "timm", "xgboost": "explain", "zarr": "zarr"}


class MissingExtraError(ValueError):
    """A ValueError like the user's other mistakes, so that the command prints no traceback."""


def import_extra(package: str, needed_by: str) -> ModuleType:
    try:
        return import_module(package)
    except ImportError as error:
        # Double quotes work in every shell, Windows' too. The cause may be a package that this one needs.
        raise MissingExtraError(
            f'{needed_by} needs {package} ({error}). Install it with: pip install "densefield[{EXTRAS[package]}]"'
        ) from error
