"""Errors that pass between ranks."""

import traceback


class ReportedElsewhereError(OSError):
    """The run has failed, and another rank is telling the user why."""


class LostContactError(ConnectionError):
    """Another rank has gone without a word."""


def portable(error: Exception, rank: int) -> Exception:
    """A stand-in that can travel to another process, which neither a traceback nor every exception can."""
    kind: type[Exception]
    kind = next((kind for kind in (OSError, ValueError, MemoryError) if isinstance(error, kind)), RuntimeError)
    if kind is OSError and type(error).__module__ == "builtins":
        kind = type(error)
    stand_in = kind(str(error))
    stand_in.add_note(f"On rank {rank}:\n{''.join(traceback.format_exception(error))}")
    return stand_in
