"""The kind of scan, as files spell it."""

import re

_SYNONYMS = {"MRI": "MR", "DWMRI": "MR", "PET": "PT"}
# DICOM's "other" and "secondary capture" say nothing of how the scan was made.
VAGUE_MODALITIES = ("OT", "SC")
_UNSTATED = (*VAGUE_MODALITIES, "OTHER", "UNKNOWN")


def modality_code(stated: object) -> str | None:
    """Return DICOM's letters for what a file calls its modality, or None if that names none."""
    if not isinstance(stated, str):
        return None
    code = stated.strip().upper().removeprefix("MET_MOD_")  # as MetaImage spells them
    if code in _UNSTATED or not re.fullmatch("[A-Z]{2,16}", code):
        return None
    return _SYNONYMS.get(code, code)
