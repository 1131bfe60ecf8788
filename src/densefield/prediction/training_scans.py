"""Recognise the scans that a run was trained, validated or tested on, so that no score counts those that it knows."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from densefield.datasets.cases import Case, Dataset, Split
from densefield.datasets.loading import LoadedCase, load_case
from densefield.datasets.splits import RunSplit, with_splits
from densefield.images.image import Image

RECORD_FILE = "training.json"
_DIGEST_BYTES = 8


@dataclass(frozen=True)
class TrainingScan:
    """What a run keeps of one of its scans. `digest` is of the voxels alone, so a copy has it too."""

    split: Split
    voxels: int
    digest: str

    @classmethod
    def of(cls, split: Split, shape: tuple[int, ...], digest: bytes) -> Self:
        return cls(split, math.prod(shape), short_digest(digest))


class TrainingScans:
    """The scans in a run's record. A model that was saved alone, or by an older release, has none."""

    def __init__(self, run: Path, *, axes: str | None) -> None:
        self._axes = axes
        record = {}
        if (run / RECORD_FILE).is_file():
            record = json.loads((run / RECORD_FILE).read_bytes())
        self._scans = {name: TrainingScan(**scan) for name, scan in record.get("scans", {}).items()}
        self._held_out = {name: scan.split for name, scan in self._scans.items() if scan.split != "train"}
        self._sizes = {scan.voxels for scan in self._scans.values()}
        self._split_by_files: dict[tuple[Path, ...], Split] = {}
        self._split_by_digest: dict[str, Split] = {}
        # A scan that was also trained on counts as that.
        for split in ("test", "validation", "train"):
            self._split_by_digest |= {scan.digest: scan.split for scan in self._scans.values() if scan.split == split}

    @property
    def seen(self) -> tuple[TrainingScan, ...]:
        """The scans that the model was trained or validated on."""
        return tuple(scan for scan in self._scans.values() if scan.split != "test")

    def with_run_splits(self, dataset: Dataset) -> Dataset:
        """Split a data set as the run did, if it is the run's."""
        cases = {case.name: case for case in dataset.cases if case.label}
        if not self._held_out or not self._held_out.keys() <= cases.keys():
            return dataset
        # Another data set may well number its cases alike.
        name = min(self._held_out)
        if not self._is_scan(cases[name], self._scans[name]):
            return dataset
        for name in cases.keys() & self._scans.keys():
            self._split_by_files[cases[name].images] = self._scans[name].split
        splits = self._held_out
        if dataset.test_cases:  # which are then the ones that a user means by that
            splits = {name: split for name, split in splits.items() if split != "test"}
        return with_splits(dataset, splits)

    def listed_split(self, case: Case) -> Split | None:
        """The split of a case that was found in the run's own data set."""
        return self._split_by_files.get(case.images)

    def split_of(self, case: Case, grid: Image, loaded: LoadedCase | None) -> RunSplit | None:
        """The split that a scan was in, under any name and in any format.

        None if the record does not tell. The voxels are read only if they are needed and not `loaded`.
        """
        if not self._scans:
            return None
        if math.prod(grid.data.shape[1:]) in self._sizes:
            loaded = loaded or self._load(case)
            digest = short_digest(loaded.digest)
            if digest in self._split_by_digest:
                return self._split_by_digest[digest]
        return self.listed_split(case) or "unseen"

    def _load(self, case: Case) -> LoadedCase:
        return load_case(Case(case.name, case.images, axes=self._axes))

    def _is_scan(self, case: Case, scan: TrainingScan) -> bool:
        try:
            loaded = self._load(case)
        except ValueError:
            return True  # its name still counts, and the fault is reported if the case is predicted
        return short_digest(loaded.digest) == scan.digest


def short_digest(digest: bytes) -> str:
    return digest[:_DIGEST_BYTES].hex()
