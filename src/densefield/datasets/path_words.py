"""Find the words in which the paths of partners differ, such as `images` against `gt` and `mask`.

Those words are a file's role. What is left of its path is its case, and is the same in both partners. That covers two
folders whose files pair up by name, and `X` beside `X_mask`, in any folders and with any words.
"""

import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher
from pathlib import Path
from typing import NamedTuple

from densefield.datasets.cases import Split
from densefield.datasets.splits import SPELLINGS, split_named
from densefield.images.names import split_name

Words = tuple[str, ...]
"""Runs of letters or of digits, in lower case and without leading zeros."""
Role = tuple[Words, ...]
"""Each part is words that follow one another. An image beside its mask may have none."""

# As in trainImages, MoNuSegTestData and valannot, but not in valve or testis.
_JOINED_SPLIT = re.compile(
    r"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))(?i:train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?)"
    r"(?=[A-Z](?![A-Z])|[^A-Za-z]|$|(?i:annot|data|im|label|mask|gt|set))"
)
_RARE_WORDS = 4
_SHORTEST_SPLIT_WORD = 3  # `tr` and `ts` count only as whole names


class Named(NamedTuple):
    """A file, with the split that its folders name, and the other words of its path."""

    path: Path
    split: Split | None
    words: Words
    name_length: int  # how many of them are from its own name

    @property
    def name_words(self) -> Words:
        return self.words[len(self.words) - self.name_length :]

    @property
    def folder_words(self) -> Words:
        return self.words[: len(self.words) - self.name_length]


class Pairing(NamedTuple):
    """The roles of two kinds of file, and the pairs that they make."""

    first: Role
    second: Role
    pairs: list[tuple[Named, Named]]

    def swapped(self) -> "Pairing":
        return Pairing(self.second, self.first, [(second, first) for first, second in self.pairs])


def words_of(text: str) -> list[str]:
    return [word.lstrip("0") or "0" for word in re.findall(r"\d+|[^\W\d_]+", text.casefold())]


def role_text(role: Role) -> str:
    """Spell a role for a message, as in `gt_manual`."""
    return "_".join(dict.fromkeys(word for part in role for word in part))


class PathIndex:
    """The files below `root`, by the words of their paths. Every search takes time in proportion to their number."""

    def __init__(self, root: Path, paths: Sequence[Path]) -> None:
        stems = Counter((path.parent, split_name(path)[0]) for path in paths)
        self.files: list[Named] = []
        for path in paths:
            stem, suffix = split_name(path)
            if stems[path.parent, stem] > 1:  # only then can a suffix be a role
                stem += suffix
            self.files.append(_named(path, path.parts[len(root.parts) : -1], stem))
        self.files = _with_splits_in_names(self.files)
        self._files_with: dict[str, list[int]] = defaultdict(list)
        for index, file in enumerate(self.files):
            for word in set(file.words):
                self._files_with[word].append(index)
        self._by_role: dict[Role, dict[tuple[Split | None, Words], Named]] = {}

    def roles_near(self, examples: Iterable[Named], count: int) -> list[tuple[Role, Role]]:
        """Return how each example differs from the `count` files that share its rarest words, the commonest first."""
        differences: Counter[tuple[Role, Role]] = Counter()
        for example in examples:
            scores: dict[int, float] = defaultdict(float)
            holders = [self._files_with[word] for word in dict.fromkeys(example.words)]
            shared = [indices for indices in holders if len(indices) > 1]
            for indices in sorted(shared, key=len)[:_RARE_WORDS]:
                for index in indices:
                    scores[index] += 1 / len(indices)
            for index in heapq.nlargest(count, scores, key=scores.__getitem__):
                if self.files[index].words != example.words:
                    differences[_difference(example.words, self.files[index].words)] += 1
        return [roles for roles, _ in differences.most_common()]

    def pairing(self, first: Role, second: Role) -> Pairing:
        """Pair the files that have these roles and are otherwise alike. One side need not name the splits."""
        if not first and not second:
            return Pairing(first, second, [])
        if not second:
            return self.pairing(second, first).swapped()
        firsts = self._with_role(first)
        pairs = []
        for (split, case), file in self._with_role(second).items():
            if split:
                splits = [split, None]
            else:
                splits = [None, *SPELLINGS]
            partners = [firsts[other, case] for other in splits if (other, case) in firsts]
            if not partners or partners[0] == file:
                continue
            if len(partners) == 1 or partners[0].split == split:
                pairs.append((partners[0], file))
        return Pairing(first, second, pairs)

    def _with_role(self, role: Role) -> dict[tuple[Split | None, Words], Named]:
        """Key the files that have a role by their split and their case. Those that share both are left out."""
        if role not in self._by_role:
            holders = [self._files_with[word] for part in role for word in part]
            files = defaultdict(list)
            for index in min(holders, key=len, default=range(len(self.files))):
                file = self.files[index]
                case = _without(file.words, role)
                if case is not None:
                    files[file.split, case].append(file)
            self._by_role[role] = {key: alike[0] for key, alike in files.items() if len(alike) == 1}
        return self._by_role[role]


def _named(path: Path, folders: Sequence[str], stem: str) -> Named:
    split = None
    name = words_of(stem)
    words = []
    for folder in folders:
        own_words = []
        for word in words_of(_JOINED_SPLIT.sub(r" \g<0> ", folder)):
            named_split = split_named(word)
            if named_split and (len(word) >= _SHORTEST_SPLIT_WORD or split_named(folder)):
                split = named_split
            else:
                own_words.append(word)
        # One partner may lie in a folder of the case's name, and the other not.
        if folder.isdigit() or name[: len(own_words)] != own_words:
            words += own_words
    # A name may repeat its folder's split, as DRIVE's 21_training and 01_test do.
    name = [word for word in name if split is None or split_named(word) != split]
    return Named(path, split, (*words, *name), len(name))


def _with_splits_in_names(files: list[Named]) -> list[Named]:
    """Where no folder names a split, names such as train_1 and testA_1 do, if there are both."""
    splits = []
    for file in files:
        match = _JOINED_SPLIT.match(file.path.name)
        splits.append(split_named(match[0]) if match else None)
    if any(file.split for file in files) or not {"train", "test"}.issubset(splits):
        return files
    return [file._replace(split=split) for file, split in zip(files, splits, strict=True)]


def _difference(words: Words, others: Words) -> tuple[Role, Role]:
    own_parts = []
    other_parts = []
    for change, start, stop, other_start, other_stop in SequenceMatcher(None, words, others).get_opcodes():
        if change in ("replace", "delete"):
            own_parts.append(words[start:stop])
        if change in ("replace", "insert"):
            other_parts.append(others[other_start:other_stop])
    return tuple(own_parts), tuple(other_parts)


def _without(words: Words, role: Role) -> Words | None:
    """Remove the last occurrence of each part of a role, or return None if one is not there."""
    for part in reversed(role):
        starts = [start for start in range(len(words)) if words[start : start + len(part)] == part]
        if not starts:
            return None
        words = words[: starts[-1]] + words[starts[-1] + len(part) :]
    return words
