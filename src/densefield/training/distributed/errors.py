"""Errors that pass between ranks."""

import traceback


class ReportedElsewhereError(OSError):
    """The run has failed, and another rank is telling the user why."""


class LostContactError(ConnectionError):
    """Another rank has gone without a word."""


def portable(error: Exception, rank: int) -> Exception:
    """A stand-in that can travel to another process, which neither a traceback nor every exception can."""
    stand_in = _builtin_type(error)(str(error))
    trace = "".join(traceback.format_exception(error))
    stand_in.add_note(f"On rank {rank}:\n{trace}")
    return stand_in


def _builtin_type(error: Exception) -> type[Exception]:
    if isinstance(error, OSError) and type(error).__module__ == "builtins":
        return type(error)
    for error_type in (OSError, ValueError, MemoryError):
        if isinstance(error, error_type):
            return error_type
    return RuntimeError
