"""The cases of one command, any of which may be tiled, finished already, or fail."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Protocol, TypeVar

from densefield.datasets.loading import naming_case, with_notes
from densefield.outputs.checks import check_outputs
from densefield.tiling.manifest import TileManifest


class _NamedCase(Protocol):
    @property
    def name(self) -> str: ...


_Case = TypeVar("_Case", bound=_NamedCase)
_Result = TypeVar("_Result")


def check_records(records: Sequence[TileManifest], *, inputs: Iterable[Path], overwrite: bool) -> None:
    """As `check_outputs`, for jobs that may have been begun."""
    for record in records:
        record.read()
    outputs, own = (path for one in records for path in one.files.paths), [one.written for one in records]
    try:
        check_outputs(outputs, inputs=inputs, overwrite=overwrite, own=set().union(*own))
    except FileExistsError as error:
        if any(record.is_begun for record in records):
            raise FileExistsError(f"{error} With --overwrite, this job's finished tiles are still used.") from error
        raise


def run_batch(
    work: Callable[[_Case, TileManifest], _Result], jobs: Iterable[tuple[_Case, TileManifest]], out: Path
) -> list[_Result]:
    """A case that fails does not stop the others: all failures are raised together, and the records then stay."""
    results, records, failures, stopped = [], [], [], ""
    for case, record in jobs:
        records.append(record)
        try:
            with naming_case(case.name):
                results.append(work(case, record))
        except (ValueError, OSError) as error:
            failures.append(with_notes(error))
            if isinstance(error, ConnectionError):  # a lost cluster would fail every other case too
                stopped = " Any others were not tried."
                break
    if failures:
        done = f" The other results are in {out}." if results else ""
        count = f"{len(failures)} of {len(records)} scans failed.{done}{stopped}"
        raise ValueError("\n".join([count] * (len(records) > 1) + failures))
    for record in records:
        record.tidy()
    return results
