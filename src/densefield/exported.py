"""Register the CRF's operations before torch loads an exported program, which names them.

Importing densefield must not import torch, and users import the two in either order. So this waits for the module
that torch imports only to save or load such a program.
"""

import sys
from importlib import import_module
from typing import Any

_SERIALIZER = "torch._export.serde.serialize"
_WITH_OPERATIONS = ("densefield.crf.operation", "densefield.crf.loss", "densefield.filtering.function")


class _Watcher:
    """A finder that finds nothing, and only sees what is imported."""

    def find_spec(self, name: str, *_: Any) -> None:
        if name == _SERIALIZER:
            _register()


def register_when_needed() -> None:
    if _SERIALIZER in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, _Watcher())


def _register() -> None:
    for name in _WITH_OPERATIONS:
        import_module(name)
