"""Tell from the names of cases which of them are of one subject.

A name is read as words and identifiers. What only tells the scans of one subject apart, such as a session, a side or
a slice, is taken out. The subject is then the name up to its first identifier that numbers subjects, and not sites or
dates: one that follows a word such as `patient`, or one that is too long or too varied to be a site's.

A name with neither, such as `smith_2`, cannot be told from a breed's `Abyssinian_2`, and stays a subject of its own.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Mapping

from densefield.datasets.splits import split_named

SUBJECT_WORDS = (
    "subject|subj|participant|patient|proband|volunteer|individual|person|donor|animal|mouse|rat"
    "|sujet|sujeto|sujeito|soggetto|paciente|paziente|participante|partecipante|teilnehmer|pacient|pacjent|pasient"
    "|potilas|hasta|пациент|患者|病人|受试者|被験者|환자"
)
# These mean a subject too, unless another identifier comes first: rock3_sub1 is a part of rock3.
_WEAK_SUBJECT_WORDS = "sub|sbj|pat|pt|p|id|no|nr|case|specimen|sample|scan|vol|volume|stack|slide|video"
_SITE_WORDS = (
    "site|center|centre|centro|zentrum|hospital|hosp|clinic|klinik|institute|institution|inst|lab|location|region|country"
    "|scanner|vendor|device|machine|camera|source|domain|dataset|data|set|cohort|group|batch|fold|split|part"
    "|tcia|class|category|type|grade|stage"
)
_PART_WORDS = "ses|session|visit|timepoint|tp|day|week|month|phase|run|echo|view|tile|patch|crop|fov|aug"
# A subject's scans may differ in these. But ct_001 and mr_001, with no word for a subject, may well be two people.
_MODALITIES = {"ct", "mr", "mri", "pet", "us", "ed", "es", "l", "r"}

_LETTER = r"[^\W\d_]"
_SEPARATOR = r"[\W_]"
# In slice_3_042 it is unclear which number is the slice's, so neither is taken.
_NUMBER = rf"(\d+|{_SEPARATOR}\d+(?!{_SEPARATOR}?\d))"
# A single letter counts only near the end of a word, or it would be found in hashes.
_SLICE = re.compile(rf"(?<!{_LETTER})((slice|frame|section|plane){_NUMBER}|[zt]{_NUMBER}(?![^\W_]{{3}}))")
_PART = re.compile(
    rf"(?<!{_LETTER})(ses-[^\W_]+"
    rf"|({_PART_WORDS}){_NUMBER}"
    rf"|(left|right|pre|post|baseline|follow{_SEPARATOR}?up|t[12](w|c|ce|gd)?|flair|dwi|adc)(?![^\W_]))"
)

_YEAR = r"(19|20)\d\d"
_MONTH = r"(0[1-9]|1[0-2]|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_DAY = r"(0[1-9]|[12]\d|3[01])"
_ANY_YEAR = r"(19|20)?\d\d"
_DATE = re.compile(
    rf"{_YEAR}{_MONTH}?|({_ANY_YEAR}{_MONTH}{_DAY}|({_DAY}{_MONTH}|{_MONTH}{_DAY}){_ANY_YEAR})(\d{{6}})?"
)
# Separators lie inside these identifiers: a date with any time, and a DICOM UID.
_SPLIT_IDENTIFIER = re.compile(
    rf"(?<!\d)(({_YEAR}[-_.]\d\d[-_.]\d\d|\d\d[-_.]\d\d[-_.]{_YEAR}|\d\d-{_MONTH}-{_DAY}(?=[_ ]))"
    r"([-_ t]\d\d[-_.]\d\d[-_.]\d\d)?|\d{8}t\d{6}|\d+(\.\d+){4,})(?!\d)"
)
# And these have letters: BIDS's labels, The Cancer Genome Atlas's barcodes, "patient A" and "patient AB12".
_LETTERED_IDENTIFIER = re.compile(
    rf"^sub-(?P<bids>[^\W_]+)(?=_[a-z])|tcga[-_](?P<tcga>\w\w[-_]\w{{4}})"
    rf"|(?<!{_LETTER})({SUBJECT_WORDS}|case|vol|volume){_SEPARATOR}(?P<letter>[a-z])(?={_SEPARATOR}+(\d+|\w\w?)$|$)"
    rf"|(?<!{_LETTER})(subject|subj|participant|patient){_SEPARATOR}(?P<code>[a-z]{{1,3}}\d{{2,}})(?![^\W_])"
)
_CAPITAL_INSIDE = re.compile(r"(?<=[a-z]{2})(?=[A-Z]([a-z]{2}|_|\b))")
# Letters and digits that mix in any other way are one identifier, such as a hash.
_WORDS_AND_NUMBERS = re.compile(
    rf"{_LETTER}*(\d+({_LETTER}\d{{0,2}})?)?|(?={_LETTER}{{3}})({SUBJECT_WORDS}|{_WEAK_SUBJECT_WORDS})\d.*"
)
_MEASURE = re.compile(r"[23]d|[37]t|\d+x")

_MARK = "#"  # starts each token that is an identifier
_FEWEST_SUBJECTS = 3
_MOST_SITES = 9
_LONGEST_SITE_CODE = 2  # digits, or letters before them

_Tokens = tuple[str, ...]


def subjects_in_names(names: Collection[str]) -> dict[str, str]:
    """Map each name to a key that the names of one subject share.

    >>> keys = subjects_in_names(["sub-01_ses-1", "Sub_1 ses2", "sub-02_ses-1", "img_1", "img_2"])
    >>> list(keys.values())
    ['sub#1', 'sub#1', 'sub#2', 'img#1', 'img#2']
    """
    stems = {}
    unnumbered = {}
    for name in names:
        text = _plain(name)
        without_parts = _PART.sub("_", text)
        without_slices = _SLICE.sub("_", without_parts)
        stem = _without_counters(_tokens(without_slices))
        if without_slices != without_parts or any(map(_is_identifier, stem)):
            stems[name] = stem
        else:
            unnumbered[name] = "".join(stem)

    keys = _cut_after_subjects(stems)
    for name, stem in stems.items():
        # 001_train and 001_test are numbered anew, unless a word says that the number is a subject's.
        if stem and split_named(stem[-1]) and not re.search(SUBJECT_WORDS, keys[name]):
            keys[name] += f"/{stem[-1]}"
    # smith_visit1 names a subject, but benign_patch1 does not.
    if _are_many(set(unnumbered.values()), len(unnumbered)):
        keys |= unnumbered
    return {name: keys.get(name, f"/{name}") for name in names}


def _plain(name: str) -> str:
    """Put a name in lower case, with its words apart and each identifier in one piece."""
    text = _CAPITAL_INSIDE.sub("_", unicodedata.normalize("NFKC", name)).casefold()
    return _SPLIT_IDENTIFIER.sub(lambda match: re.sub(f"{_SEPARATOR}|(?<=[0-9])t", "", match[0]), text)


def _tokens(text: str) -> _Tokens:
    """Split a plain name into words and marked identifiers."""
    text = text.strip("_-. ")
    lettered = _LETTERED_IDENTIFIER.search(text)
    if lettered:
        word = re.findall(f"{_LETTER}+", lettered[0])[0]
        identifier = re.sub(
            _SEPARATOR, "", lettered["bids"] or lettered["tcga"] or lettered["letter"] or lettered["code"]
        )
        return (*_tokens(text[: lettered.start()]), word, _MARK + identifier)

    tokens = []
    for chunk in re.findall(r"[^\W_]+", text):
        if _MEASURE.fullmatch(chunk):
            tokens.append(chunk)
        elif _WORDS_AND_NUMBERS.fullmatch(chunk):
            tokens += re.sub(r"\d+", rf" {_MARK}\g<0> ", chunk).split()
        else:
            tokens.append(_MARK + chunk)
    return tuple(tokens)


def _is_identifier(token: str) -> bool:
    return token.startswith(_MARK)


def _without_counters(tokens: _Tokens) -> _Tokens:
    """Drop the identifiers that come before a subject's, as in img7_patient3, apart from those of sites."""
    kept: list[str] = []
    for index, token in enumerate(tokens):
        previous = tokens[index - 1] if index else ""
        if _is_identifier(token) and re.fullmatch(SUBJECT_WORDS, previous) and not _DATE.fullmatch(token[1:]):
            return (*kept, token)
        if not _is_identifier(token) or re.fullmatch(_SITE_WORDS, previous):
            kept.append(token)
    return tokens


def _cut_after_subjects(stems: Mapping[str, _Tokens]) -> dict[str, str]:
    """Key each name by its tokens up to the identifier that numbers subjects, or by all of them.

    The names that agree up to an identifier are judged together, one identifier after another.
    """
    keys = {}
    positions = dict.fromkeys(stems, -1)  # of the identifier that each name has reached
    while positions:
        alike: dict[str, dict[str, int]] = defaultdict(dict)
        for name, position in positions.items():
            tokens = stems[name]
            later = [index for index in range(position + 1, len(tokens)) if _is_identifier(tokens[index])]
            if later:
                alike[_key(tokens[: later[0]])][name] = later[0]
            else:
                keys[name] = _key(tokens)

        positions = {}
        for group in alike.values():
            values = {stems[name][index].removeprefix(_MARK) for name, index in group.items()}
            first_name, first_index = next(iter(group.items()))
            previous = stems[first_name][first_index - 1] if first_index else ""
            if _is_subject_word(previous, values):
                for name, index in group.items():
                    keys[name] = _key([token for token in stems[name][: index + 1] if token not in _MODALITIES])
            elif _number_subjects(previous, values, len({stems[name] for name in group})):
                for name, index in group.items():
                    keys[name] = _key(stems[name][: index + 1])
            else:
                positions |= group
    return keys


def _key(tokens: Collection[str]) -> str:
    """Join tokens, so that neither separators nor leading zeros count."""
    return re.sub(rf"{_MARK}0+(?=\d)", _MARK, "".join(tokens))


def _is_subject_word(word: str, values: Collection[str]) -> bool:
    """Whether the word before these identifiers says that they are of subjects."""
    if re.fullmatch(f"{SUBJECT_WORDS}|tcga", word):
        # Patients may be numbered from 2001.
        return not all(_DATE.fullmatch(value) and not re.fullmatch(_YEAR, value) for value in values)
    # The p53 of every name is a stain.
    if len(word) == 1 and len(values) == 1:
        return False
    return bool(re.fullmatch(_WEAK_SUBJECT_WORDS, word)) and not all(map(_DATE.fullmatch, values))


def _number_subjects(previous: str, values: Collection[str], name_count: int) -> bool:
    """Whether the identifiers that follow the token `previous` in `name_count` names are of subjects."""
    if re.fullmatch(f"{_SITE_WORDS}|{_MONTH}", previous):
        return False
    if all(_DATE.fullmatch(value) or _DATE.fullmatch(previous.removeprefix(_MARK) + value) for value in values):
        return False
    if _are_many(values, name_count):
        return True
    # A site's code is short, as H1 or 02 is, and unlike 00005 or embryo3.
    is_word = previous.isalpha() and len(previous) > _LONGEST_SITE_CODE and not re.fullmatch(_PART_WORDS, previous)
    are_long = all(len(value) > _LONGEST_SITE_CODE for value in values)
    return (is_word or are_long) and len(values) >= _FEWEST_SUBJECTS


def _are_many(groups: Collection[str], name_count: int) -> bool:
    """Whether these are subjects by their number. Sites are few, and each has more cases than there are sites."""
    count = len(groups)
    return count >= _FEWEST_SUBJECTS and (count > _MOST_SITES or count >= name_count / count)
