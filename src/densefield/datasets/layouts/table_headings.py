"""The headings by which a table's columns are known.

Each pattern is matched against a heading's letters and digits alone. In each tuple the strongest comes first.
"""

import re
import unicodedata
from collections.abc import Sequence

from densefield.datasets.subject_names import SUBJECT_WORDS

_ID = "((anon|anonymous|pseudo)?(u?id|name|no|nr|num|number|code|key)|anon|hash|pseudonym)"
CASE_HEADINGS = (f"cases?{_ID}?", "name|id", f"(scan|image|sample){_ID}|filename")

_SUBJECT = f"({SUBJECT_WORDS})(s|en|in|a|а)?"
_NUMBER = (
    "(u?ids?|guid|identifier|identifiant|identificador|no|nr|num|number|nummer|numero|code|codigo|codice|barcode|key"
    "|kennung|index|idx|ref|mrn|номер|код|编号|号|番号|번호)"
)
_NAME = "((first|last|family|full|sur)?name|initials|nom|nombre|nome|naam|фио|имя|姓名|氏名|名|이름)"
_OF = "(of|ofthe|de|del|du|do|da|des|di|van)?"
_QUALIFIER = (
    r"(anon(ym\w{0,6})?|pseudo(nym\w{0,5})?|deid(entified)?|hash(ed)?|coded|study|trial|unique|new|orig(inal)?)?"
)
# These say in so many words whose scan it is, and so count even where they are the same in every row.
PLAIN_SUBJECT_HEADINGS = (
    f"{_QUALIFIER}{_SUBJECT}{_QUALIFIER}{_NUMBER}?{_QUALIFIER}",
    f"{_QUALIFIER}(n|{_NUMBER}){_OF}({SUBJECT_WORDS})[aа]?{_QUALIFIER}",
    f"{_QUALIFIER}({_SUBJECT}{_NAME}|{_NAME}{_OF}{_SUBJECT}){_QUALIFIER}",
    f"{_QUALIFIER}(sub|sbj|pat|pt|p|specimen){_QUALIFIER}({_NUMBER}|{_NAME}){_QUALIFIER}",
)
SUBJECT_HEADINGS = (
    *PLAIN_SUBJECT_HEADINGS[:2],
    f"(?!issuer).*{_SUBJECT}({_QUALIFIER}{_NUMBER}{_QUALIFIER}|id(?!entity|type).*)",
    # Those of hospitals, XNAT, ADNI, the UK Biobank, the Genomic Data Commons and REDCap.
    f"{_QUALIFIER}(mrn|(medical)?record{_NUMBER}|nhs{_NUMBER}|subjectlabel|rid|eid|casesubmitterid){_QUALIFIER}",
    PLAIN_SUBJECT_HEADINGS[2],
    f".*{_SUBJECT}{_NAME}",
    PLAIN_SUBJECT_HEADINGS[3],
    "(sub|pat|pt|p|specimen)(anon|hash|pseudonym)?",
)

# Under any other heading, repeating values may still be subjects. Plain numbers are so only under one like this.
ID_HEADING = f".*{_NUMBER}|{_ID}"
NOT_SUBJECT_HEADINGS = (
    ".*(slice|frame|visit|session|time|date|fold|site|cent(er|re)|scanner|vendor|model|stage|grade|class).*",
    ".*(split|diagnosis|note|comment|rater|reader|annotator|modality|sequence)s?.*",
)

SPLIT_HEADINGS = (".*splits?|splitname", "set|subset|partition")
LABEL_HEADING = "labels?(map)?(path|file|name)*"
MASK_HEADING = "masks?(path|file|name)*"
_FILE_HEADING = "(image|seg|gt|channel)s?(path|file)*"
KNOWN_HEADINGS = (*CASE_HEADINGS, *SUBJECT_HEADINGS, *SPLIT_HEADINGS, LABEL_HEADING, MASK_HEADING, _FILE_HEADING)


def first_match(headings: Sequence[str], patterns: Sequence[str]) -> str | None:
    """Return the heading that matches the earliest pattern."""
    for pattern in patterns:
        for heading in headings:
            if re.fullmatch(pattern, letters_and_digits(heading)):
                return heading
    return None


def letters_and_digits(text: str) -> str:
    """Put text in lower case, without its accents, spaces and punctuation."""
    bare = re.sub(r"[\W_]", "", unicodedata.normalize("NFKD", text).casefold())
    return unicodedata.normalize("NFC", bare)
