"""The `densefield` command."""

import re
import sys
import warnings
from collections.abc import Sequence

from densefield.cli import commands, train  # noqa: F401 (importing a command registers it)
from densefield.cli.allocator import keep_freed_memory
from densefield.cli.app import app


def main(arguments: Sequence[str] | None = None) -> None:
    keep_freed_memory()
    warnings.formatwarning = lambda message, *_, **__: f"densefield: warning: {message}\n"
    words = sys.argv[1:] if arguments is None else list(arguments)
    if words[:1] == ["train"]:
        words = train.with_dataset_first(words)
    try:
        command, bound, unparsed = app.parse_args(words)
        if "typed" in unparsed:
            options = (word[2:].partition("=")[0] for word in words if word.startswith("--"))
            bound.arguments["typed"] = {option.replace("-", "_") for option in options}
        command(*bound.args, **bound.kwargs)
    except KeyboardInterrupt:
        sys.exit(130)
    except (ValueError, OSError) as error:
        # Torch's own words, when an encoder batch-normalises one value for each image.
        sys.exit(f"densefield: {error}" + ". Raise --batch-size." * ("more than 1 value per channel" in str(error)))
    except (MemoryError, RuntimeError) as error:
        # Torch has no exception of its own for a failed allocation on the CPU.
        if isinstance(error, RuntimeError) and not re.search("allocate|out of memory", str(error)):
            raise
        sys.exit("densefield: out of memory. Use smaller scans, or a smaller --patch-size, --batch-size or --filters.")
