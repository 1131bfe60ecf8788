"""Check and run the cases of one command, any of which may be tiled, be finished already, or fail."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol, TypeVar

from densefield.datasets.loading import naming_case, with_notes
from densefield.devices import is_out_of_memory
from densefield.outputs.checks import check_outputs
from densefield.outputs.locks import claimed
from densefield.outputs.progress import counted
from densefield.tiling.manifest import TileManifest


class _NamedCase(Protocol):
    @property
    def name(self) -> str: ...


_Case = TypeVar("_Case", bound=_NamedCase)
_Result = TypeVar("_Result")


def check_records(records: Sequence[TileManifest], *, inputs: Iterable[Path], overwrite: bool) -> None:
    """Refuse outputs as `check_outputs` does, but allow those that an earlier run of the same jobs wrote."""
    outputs: list[Path] = []
    written: set[Path] = set()
    for record in records:
        record.read()
        outputs += record.files.paths
        written.update(record.written)
    try:
        check_outputs(outputs, inputs=inputs, overwrite=overwrite, own=written, ledger=records[0].ledger)
    except FileExistsError as error:
        if any(record.is_begun for record in records):
            raise FileExistsError(f"{error} With --overwrite, this job's finished tiles are still used.") from error
        raise


def run_batch(
    work: Callable[[_Case, TileManifest], _Result],
    cases: Sequence[_Case],
    records: Sequence[TileManifest],
    *,
    task: str,
    progress: bool,
) -> list[_Result]:
    """Call `work` on each case, with its outputs claimed, and remove the manifests once all have succeeded.

    A case that fails does not stop the others: all failures are raised together at the end.
    """
    out = records[0].files.labels.parent
    results = []
    failures = []
    is_cluster_lost = False
    names = [record.files.labels.name for record in records]
    with claimed(out, names, records[0].source):
        for case, record in counted(list(zip(cases, records, strict=True)), task, show=progress):
            try:
                with naming_case(case.name), _explaining_lack_of_memory():
                    results.append(work(case, record))
            except (ValueError, OSError) as error:
                failures.append(with_notes(error))
                is_cluster_lost = isinstance(error, ConnectionError)
                if is_cluster_lost:  # every other case would fail too
                    break
        if not failures:
            for record in records:
                record.tidy()
            return results

    if len(records) == 1:
        raise ValueError(failures[0])
    summary = f"{len(failures)} of {len(records)} scans failed."
    if results:
        summary += f" The other results are in {out}."
    if is_cluster_lost:
        summary += " Any others were not tried."
    raise ValueError("\n".join([summary, *failures]))


@contextmanager
def _explaining_lack_of_memory() -> Iterator[None]:
    """Make a failed allocation the fault of one case, since the next may well fit."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise ValueError("out of memory. Use a small --tile, such as 128, or crop the scan.") from error
