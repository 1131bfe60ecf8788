"""One thing that is wrong with a data set."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

_SHOWN_OF_A_KIND = 10


@dataclass(frozen=True)
class Problem:
    """An error stops training. Anything else is a warning: it may be meant."""

    kind: str
    text: str
    cases: tuple[str, ...] = ()
    is_error: bool = True


def abridged(problems: Sequence[Problem]) -> list[str]:
    """Their texts, but only the first few of each kind, so that no kind pushes another off the screen."""
    lines = []
    for kind, count in Counter(problem.kind for problem in problems).items():
        lines += [problem.text for problem in problems if problem.kind == kind][:_SHOWN_OF_A_KIND]
        if count > _SHOWN_OF_A_KIND:
            lines.append(f"... and {count - _SHOWN_OF_A_KIND:,} more of the kind '{kind}'.")
    return lines
