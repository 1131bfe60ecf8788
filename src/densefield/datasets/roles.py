"""What the name of a file or a column says that it holds."""

import re
from collections.abc import Collection
from pathlib import Path

from densefield.images.guards import first_few
from densefield.images.names import split_name

# The long ones count anywhere in a name, and the short ones only as words, or "thyroid" would hold a ROI.
_LABEL = re.compile(
    r"(?<!un)label|mask(?!ed)|segm|truth|annot|trimap|lesion|tumou?r|consensus|manual|rater"
    r"|(?<![a-z])(d?segs?|gt|rois?|msk|wmh|ot)(path|file|name)*(?![a-z])"
)
_ONLY_A_ROLE = re.compile(
    r"(label|mask|seg|segmentation|gt|ground|truth|groundtruth|annotation|trimap|image|img|volume|raw|scan)s?"
)
_A_PREDICTION = re.compile(
    r"(?<![a-z])(pred|predicted|prediction|prob|probability|probabilities|softmax|logit)s?(?![a-z])", re.IGNORECASE
)


def is_label_like(name: str) -> bool:
    return bool(_LABEL.search(name.casefold()))


def is_brain_mask(name: str) -> bool:
    return "brain" in name.casefold() and bool(re.search("mask(?!ed)", name.casefold()))


def is_label_map(name: str) -> bool:
    """A brain mask is named like one too."""
    return is_label_like(name) and not is_brain_mask(name)


def without_role(name: str) -> tuple[str, ...]:
    """The runs of letters and of digits that say which case a file is, and not whether it is its image or its mask."""
    return tuple(word for word in re.findall(r"\d+|[^\d\s_./-]+", name.casefold()) if not _ONLY_A_ROLE.fullmatch(word))


def without_prediction_words(name: str) -> str:
    return _A_PREDICTION.sub("", name)


def label_among(names: Collection[str], label_file: str | None, source: Path) -> str | None:
    """The one that `label_file` names, or else the only one that looks like a label map. `names` are in lower case."""
    if not label_file:
        likely = list(filter(is_label_map, names))
        return likely[0] if len(likely) == 1 else None
    named = "/".join(split_name(part)[0] for part in re.split(r"[/\\]", label_file)).strip(" *_-.").casefold()
    found = [name for name in names if name in (named, f"{named}.seg")]
    found = found or [name for name in names if name.endswith(f"/{named}")]
    if len(found) != 1:
        raise ValueError(
            f"--label-file is {label_file}, but {source} has {first_few(sorted(names))}. Name one of those."
        )
    return found[0]
