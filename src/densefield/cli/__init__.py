"""The `densefield` command."""

import io
import re
import sys
import warnings
from collections.abc import Sequence
from itertools import pairwise

from densefield.cli import check, commands, compare, refine, train  # noqa: F401 (importing a command registers it)
from densefield.cli.allocator import keep_freed_memory
from densefield.cli.app import app

_NUMBER = re.compile(r"(--[\w-]+=)?[\d.]*\d\.?(e[-+]?\d+)?", re.IGNORECASE)
_LESS_MEMORY = {
    **dict.fromkeys(("train", "compare"), ", or a smaller --patch-size, --batch-size or --filters"),
    "tune": ", or wider sigmas",
    **dict.fromkeys(("predict", "refine", "evaluate"), ", or a small --tile, such as 128"),
}


def main(arguments: Sequence[str] | None = None) -> None:
    keep_freed_memory()
    warnings.formatwarning = lambda message, *_, **__: f"densefield: warning: {message}\n"
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name in a script that the terminal lacks
    words = sys.argv[1:] if arguments is None else list(arguments)
    if words[:1] in (["train"], ["refine"], ["tune"], ["compare"]):
        words = _with_path_first(words)
    try:
        command, bound, unparsed = app.parse_args(words)
        if "typed" in unparsed:
            options = (word[2:].partition("=")[0] for word in words if word.startswith("--"))
            bound.arguments["typed"] = {option.replace("-", "_") for option in options}
        command(*bound.args, **bound.kwargs)
    except KeyboardInterrupt as stop:
        for note in getattr(stop, "__notes__", ()):
            print(f"Interrupted. {note}", file=sys.stderr)
        sys.exit(130)
    except (ValueError, OSError) as error:
        # Torch's own words, when an encoder batch-normalises one value for each image.
        sys.exit(f"densefield: {error}" + ". Raise --batch-size." * ("more than 1 value per channel" in str(error)))
    except (MemoryError, RuntimeError) as error:
        # Torch has no exception of its own for a failed allocation on the CPU.
        if isinstance(error, RuntimeError) and not re.search("allocate|out of memory", str(error)):
            raise
        sys.exit(f"densefield: out of memory. Use smaller scans{_LESS_MEMORY.get(words[0], '')}.")


def _with_path_first(words: list[str]) -> list[str]:
    """An option that takes several numbers would swallow a path that follows them."""
    for index, (previous, word) in enumerate(pairwise(words), start=1):
        if _NUMBER.fullmatch(previous) and not (word.startswith("-") or _NUMBER.fullmatch(word)):
            path_came_first = not words[1].startswith("-")
            return words if path_came_first else [words[0], word, *words[1:index], *words[index + 1 :]]
    return words
