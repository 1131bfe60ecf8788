"""The `densefield` command."""

import sys
import warnings
from collections.abc import Sequence

from densefield.cli.allocator import keep_freed_memory
from densefield.cli.commands import app


def main(arguments: Sequence[str] | None = None) -> None:
    keep_freed_memory()
    warnings.formatwarning = lambda message, *_, **__: f"densefield: warning: {message}\n"
    try:
        app(arguments, result_action="return_value")
    except (ValueError, OSError, MemoryError) as error:
        sys.exit(f"densefield: {str(error) or 'out of memory'}")
