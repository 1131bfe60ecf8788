"""The `densefield` command."""

import io
import re
import sys
import warnings
from collections.abc import Sequence
from itertools import pairwise

from densefield.cli import commands, compare, propagate, refine, train  # noqa: F401 (importing a command registers it)
from densefield.cli.allocator import keep_freed_memory
from densefield.cli.app import app

_NUMBER = re.compile(r"(--[\w-]+=)?[\d.]*\d\.?(e[-+]?\d+)?", re.IGNORECASE)
_SMALLER_TRAINING = ", or a smaller --patch-size, --batch-size or --filters"
_LESS_MEMORY = {
    "train": _SMALLER_TRAINING,
    "compare": _SMALLER_TRAINING,
    "tune": ", or wider sigmas",
    "evaluate": ", or a small --tile, such as 128",
}
_COMMANDS_WITH_NUMBER_LISTS = ("train", "refine", "tune", "compare", "check")


def main(arguments: Sequence[str] | None = None) -> None:
    keep_freed_memory()
    warnings.formatwarning = lambda message, *_, **__: f"densefield: warning: {message}\n"
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name in a script that the terminal lacks
    if arguments is None:
        arguments = sys.argv[1:]
    words = list(arguments)
    if words and words[0] in _COMMANDS_WITH_NUMBER_LISTS:
        words = _with_path_first(words)
    try:
        command, bound, unparsed = app.parse_args(words)
        if "typed" in unparsed:
            bound.arguments["typed"] = _option_names(words)
        command(*bound.args, **bound.kwargs)
    except KeyboardInterrupt as stop:
        for note in getattr(stop, "__notes__", ()):
            print(f"Interrupted. {note}", file=sys.stderr)
        sys.exit(130)
    except (ValueError, OSError) as error:
        message = f"densefield: {error}"
        # Torch's own words, when an encoder batch-normalises one value for each image.
        if "more than 1 value per channel" in message:
            message += ". Raise --batch-size."
        sys.exit(message)
    except (MemoryError, RuntimeError) as error:
        from densefield.devices import is_out_of_memory

        if not is_out_of_memory(error):
            raise
        sys.exit(f"densefield: out of memory. Use smaller scans{_LESS_MEMORY.get(words[0], '')}.")


def _option_names(words: list[str]) -> set[str]:
    """The options among the words, as Python spells them."""
    names = set()
    for word in words:
        if word.startswith("--"):
            option = word.removeprefix("--").partition("=")[0]
            names.add(option.replace("-", "_"))
    return names


def _with_path_first(words: list[str]) -> list[str]:
    """Move a path that follows a number to the front, or an option that takes several numbers would swallow it."""
    command, *arguments = words
    if not arguments or not arguments[0].startswith("-"):
        return words
    for index, (previous, word) in enumerate(pairwise(arguments), start=1):
        is_path = not word.startswith("-") and not _NUMBER.fullmatch(word)
        if is_path and _NUMBER.fullmatch(previous):
            path = arguments.pop(index)
            return [command, path, *arguments]
    return words
