"""One thing that is wrong with a data set."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

_SHOWN_OF_A_KIND = 10


@dataclass(frozen=True)
class Problem:
    """An error, which stops training, or a warning about something that may be meant.

    Attributes:
        kind: A few words that all problems of this sort share.
        text: The message for the user.
        cases: The names of the cases that it concerns.
    """

    kind: str
    text: str
    cases: tuple[str, ...] = ()
    is_error: bool = True


def abridged(problems: Sequence[Problem]) -> list[str]:
    """Return the texts of the first few problems of each kind, so that no kind pushes another off the screen."""
    texts_by_kind = defaultdict(list)
    for problem in problems:
        texts_by_kind[problem.kind].append(problem.text)
    lines = []
    for kind, texts in texts_by_kind.items():
        lines += texts[:_SHOWN_OF_A_KIND]
        if len(texts) > _SHOWN_OF_A_KIND:
            lines.append(f"... and {len(texts) - _SHOWN_OF_A_KIND:,} more of the kind '{kind}'.")
    return lines
