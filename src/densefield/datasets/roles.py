"""Tell from the name of a file or a column what its role is: an image, a label map, a mask or a prediction."""

import re
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from densefield.images.guards import first_few
from densefield.images.names import split_name

# The long words count anywhere in a name. The short ones count only as whole words, or "thyroid" would hold a ROI.
_LABEL_WORD = re.compile(
    r"(?<!un)label|mask(?!ed)|segm|truth|annot|trimap|lesion|tumou?r|consensus|manual|rater"
    r"|(?<![a-z])(d?segs?|gt|rois?|msk|wmh|ot)(path|file|name)*(?![a-z])"
)
_ROLE_WORD = re.compile(
    r"(label|mask|seg|segmentation|gt|ground|truth|groundtruth|annotation|trimap|image|img|volume|raw|scan)s?"
)
_PREDICTION_WORD = re.compile(
    r"(?<![a-z])(pred|predicted|prediction|prob|probability|probabilities|softmax|logit)s?(?![a-z])", re.IGNORECASE
)
_SCAN_WORD = re.compile(r"(?<![a-z])(image|img|volume|raw|scan|input|original)s?(?![a-z])")
# What data sets ship beside their scans and their maps of classes.
_BY_PRODUCT_WORD = re.compile(
    r"instance|overlay|preview|thumbnail|visuali[sz]|(object|colou?r(ed)?|(?<![a-z])(edge|vis))s?(?![a-z])"
)
_RATER_WORD = re.compile(r"rater|reader|observer|expert|annotator|manual|consensus")
_STROKE_WORD = re.compile(r"(?<![a-z])(scribbles?|strokes|seeds)(?![a-z])", re.IGNORECASE)  # a stroke is a disease


def is_label_like(name: str) -> bool:
    """Whether the name suggests a label map or a brain mask, and so not an image."""
    return bool(_LABEL_WORD.search(name.casefold()))


def is_brain_mask(name: str) -> bool:
    return bool(re.search("brain(?!.?stem)", name.casefold()) and re.search("mask(?!ed)", name.casefold()))


def is_label_map(name: str) -> bool:
    return is_label_like(name) and not is_brain_mask(name)


def is_scan_like(name: str) -> bool:
    return bool(_SCAN_WORD.search(name.casefold()))


def is_by_product(name: str) -> bool:
    return bool(_BY_PRODUCT_WORD.search(name.casefold()) or _PREDICTION_WORD.search(name))


def structure_name(role: str) -> str:
    """Return a role less the words that only say that it is a mask, which may leave nothing."""
    words = re.split(r"[/\s_.-]+", role)
    return "_".join(word for word in words if word and not _ROLE_WORD.fullmatch(word.casefold()))


def may_be_structures(roles: Collection[str]) -> bool:
    """Whether none is a rater's, or only `mask`, which beside another may be the field of view."""
    words = [set(re.findall(r"[^\W\d_]{4,}", role.casefold())) for role in roles]
    shared = set.intersection(*words)
    for role, own_words in zip(roles, words, strict=True):
        names_a_structure = any(not _RATER_WORD.search(word) for word in own_words - shared)
        if not structure_name(role) or (_RATER_WORD.search(role.casefold()) and not names_a_structure):
            return False
    return True


def structure_names(roles: Sequence[str]) -> list[str]:
    """Name structures after their files, in a way that tells them apart.

    >>> structure_names(["segmentations/liver", "segmentations/lung_left-mask"])
    ['liver', 'lung_left']
    """
    names = [structure_name(role) for role in roles]
    if all(names) and len(set(names)) == len(names):
        return names
    return list(roles)


def wanted_patterns(label_file: str) -> list[str]:
    """Return what `label_file` lists, in lower case and without suffixes."""
    return [_without_suffixes(item).strip(" _-./").casefold() for item in label_file.split(",")]


def _without_suffixes(path: str) -> str:
    return "/".join(split_name(part)[0] for part in re.split(r"[/\\]", path))


def choose_labels(names: Collection[str], label_file: str, source: Path) -> list[str]:
    """Return the name that `label_file` asks for, or the several that it lists, matches with * or has in it."""
    try:
        return [choose_label(names, label_file, source)]
    except ValueError:
        chosen = []
        for pattern in wanted_patterns(label_file):
            forms = (pattern, f"{pattern}.seg", f"*/{pattern}", f"{pattern}/*")
            matches = [name for name in sorted(names) if any(fnmatchcase(name, form) for form in forms)]
            is_ambiguous = "*" not in pattern and sum(name.endswith(f"/{pattern}") for name in matches) > 1
            if not matches or is_ambiguous:
                raise
            chosen += matches
        return list(dict.fromkeys(chosen))


def case_words(name: str) -> tuple[str, ...]:
    """Split a name into runs of letters and of digits, and drop the words that only give the file's role.

    >>> case_words("Liver07_mask")
    ('liver', '07')
    """
    words = re.findall(r"\d+|[^\d\s_./-]+", name.casefold())
    return tuple(word for word in words if not _ROLE_WORD.fullmatch(word))


def without_prediction_words(name: str) -> str:
    return _PREDICTION_WORD.sub("", name)


def without_stroke_words(name: str) -> str:
    return _STROKE_WORD.sub("", name)


def choose_label(names: Collection[str], label_file: str, source: Path) -> str:
    """Return the name that `label_file` asks for. `names` are those of files or columns, in lower case."""
    wanted = _without_suffixes(label_file).strip(" *_-.").casefold()
    matches = [name for name in names if name in (wanted, f"{wanted}.seg")]
    if not matches:
        matches = [name for name in names if name.endswith(f"/{wanted}")]
    if len(matches) != 1:
        raise unknown_label_file(label_file, names, source)
    return matches[0]


def unknown_label_file(label_file: str, names: Collection[str], source: Path) -> ValueError:
    return ValueError(f"--label-file is {label_file}, but {source} has {first_few(sorted(names))}. Name one of those.")
