"""The table of a folder's measurements, and the page that shows its least trusted cases."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

from densefield.datasets.cases import Case
from densefield.images.files import read_image
from densefield.images.formats.dicom import is_segmentation
from densefield.images.guards import first_few
from densefield.images.label_codes import as_label
from densefield.images.labels import read_labels
from densefield.images.orientation import align
from densefield.images.prediction import as_label_values
from densefield.images.sizes import SizeUnit, readable_unit
from densefield.model.config import ModelConfig
from densefield.outputs.checks import check_outputs
from densefield.outputs.ledger import Ledger
from densefield.outputs.locks import in_turn
from densefield.outputs.tables import write_csv
from densefield.prediction.measurements import NOTE, CaseMeasurements, trust_of
from densefield.reports.overlays import CaseView
from densefield.reports.plots import draw_ranked
from densefield.reports.report import write_report
from densefield.reports.scans import scan_if_readable, view_of_images
from densefield.reports.tables import TextTable

MEASUREMENTS_FILE = "measurements.csv"
PAGE_FILE = "measurements.html"  # not report.html, as `evaluate` may write to the same folder
_LISTED_CASES = 10
_DRAWN_CASES = 3
_CUBIC_MILLIMETRES_IN_ML = 1000
_TRUST_EXPLAINED = (
    "Trust is low where the model finds a label possible in many more voxels than it gave it, and where a label is "
    "missing that most cases have. It needs no true labels, and only ranks the cases: it is not their Dice, and a "
    "model can be sure and wrong."
)


def check_summary(folder: Path, inputs: Sequence[Path]) -> None:
    """Refuse, before any work, a table or a page that is not as densefield wrote it."""
    # Making the folder only for the lock, and removing it again, would take it from under another command.
    if not folder.is_dir():
        return
    with in_turn(folder):
        _check_files(Ledger(folder), inputs)


def write_summary(folder: Path, config: ModelConfig, source: str, drawable: Mapping[Path, Case]) -> None:
    """Write both files for all results of `source` in `folder`. `drawable` has the scans of those that can be drawn."""
    if not folder.is_dir():  # as no case has succeeded
        return
    with in_turn(folder):
        ledger = Ledger(folder)
        sources = ledger.notes("source")
        notes = ledger.notes(NOTE)
        paths = [path for path in notes if path.exists() and sources[path] == source]
        # A case may be there in several formats, of which one that can be drawn goes last and so wins.
        paths.sort(key=lambda path: path in drawable)
        path_of = {notes[path]["case"]: path for path in paths}
        measured = {path: notes[path] for _, path in sorted(path_of.items())}
        if measured:
            _write_files(ledger, measured, config, drawable)


def _check_files(ledger: Ledger, inputs: Sequence[Path] = ()) -> list[Path]:
    files = [ledger.folder / MEASUREMENTS_FILE, ledger.folder / PAGE_FILE]
    check_outputs(files, inputs=inputs, overwrite=True, ledger=ledger)
    return files


def _write_files(
    ledger: Ledger, measured: Mapping[Path, CaseMeasurements], config: ModelConfig, drawable: Mapping[Path, Case]
) -> None:
    paths = list(measured)
    cases = list(measured.values())
    trust = trust_of(cases)
    ranking = sorted(range(len(cases)), key=lambda index: trust[index])
    ranks = {index: rank for rank, index in enumerate(ranking, start=1)}
    units = _units(cases)
    rows = [_rows(case, config, units[index], trust[index], ranks[index]) for index, case in enumerate(cases)]

    captions: dict[Path, str] = {}
    for index in ranking[:_LISTED_CASES]:
        if paths[index] in drawable and len(captions) < _DRAWN_CASES:
            captions[paths[index]] = f"{cases[index]['case']}, trust {trust[index]:.3f}"
    table, page = _check_files(ledger)  # again, as either may have been edited meanwhile
    with ledger.recording([table, page]):
        page.unlink(missing_ok=True)  # an earlier page would pass for that of the new table
        write_csv(table, [row for case_rows in rows for row in case_rows])
        write_report(
            page,
            title="Prediction",
            verdict=f"Of {len(cases):,} case(s), look first at {cases[ranking[0]]['case']}.",
            remarks=[_TRUST_EXPLAINED, f"{MEASUREMENTS_FILE} has every case and label."],
            tables=[_least_trusted([rows[index] for index in ranking[:_LISTED_CASES]])],
            ranked={"Trust": draw_ranked("trust", {"all cases": trust})},
            cases=_views(captions, drawable, config),
        )


def _units(cases: Sequence[CaseMeasurements]) -> list[SizeUnit]:
    """One unit for all volumes and one for all areas, and counts for the cases that state no size."""
    sizes: dict[int, list[float]] = {2: [], 3: []}
    for case in cases:
        if case["voxel"] is not None:
            sizes[case["axes"]] += [case["voxel"] * label["voxels"] for label in case["labels"] if label["voxels"]]
    typical = {axes: median(values or [0]) for axes, values in sizes.items()}
    units = []
    for case in cases:
        size = None
        if case["voxel"] is not None:
            size = typical[case["axes"]]
        units.append(readable_unit(size, case["axes"]))
    return units


def _rows(case: CaseMeasurements, config: ModelConfig, unit: SizeUnit, trust: float, rank: int) -> list[dict[str, Any]]:
    rows = []
    voxel = case["voxel"]
    for (value, name), label in zip(config.reported.items(), case["labels"], strict=True):
        row: dict[str, Any] = {
            "case": case["case"],
            "label": as_label(value),
            "name": name,
            "size": _rounded(label["voxels"] * (voxel or 1) / unit.size),
            "unit": unit.name,
            "volume_ml": None,
            "area_mm2": None,
            "voxels": label["voxels"],
            "components": label["components"],
        }
        if voxel is not None and case["axes"] == 3:
            row["volume_ml"] = _rounded(label["voxels"] * voxel / _CUBIC_MILLIMETRES_IN_ML)
        elif voxel is not None:
            row["area_mm2"] = _rounded(label["voxels"] * voxel)
        columns = _intensity_columns(config, len(label["intensities"]) or len(config.channel_names))
        row |= dict.fromkeys(columns)  # they stay empty for a label that was not found
        for column, intensity in zip(columns, label["intensities"], strict=False):
            row[column] = _rounded(intensity)
        row |= {"confidence": round(label["confidence"], 4), "trust": round(trust, 4), "rank": rank}
        rows.append(row)
    return rows


def _intensity_columns(config: ModelConfig, channels: int) -> list[str]:
    """A scan's channels are not the model's where one is grey and the other in colour."""
    if channels == 1:
        return ["mean_intensity"]
    names: Sequence[object] = config.channel_names
    if len(set(names)) != channels:
        names = range(channels)
    return [f"mean_intensity_{name}" for name in names]


def _rounded(value: float) -> float:
    """Headers hold single precision, so further digits would be noise."""
    return float(f"{value:.7g}")


def _least_trusted(rows_by_case: Sequence[Sequence[Mapping[str, Any]]]) -> TextTable:
    lines = []
    for rows in rows_by_case:
        found = [row for row in rows if row["voxels"]]
        weakest = min(found or rows, key=lambda row: row["confidence"])
        missing = first_few([row["name"] for row in rows if not row["voxels"]])
        size = f"{weakest['size']:.4g} {weakest['unit']}"
        lines.append([weakest["case"], f"{weakest['trust']:.3f}", weakest["name"], size, missing or "-"])
    return TextTable("The least trusted cases", ("case", "trust", "least sure label", "its size", "not found"), lines)


def _views(captions: Mapping[Path, str], cases: Mapping[Path, Case], config: ModelConfig) -> Iterator[CaseView]:
    names = dict(zip(config.label_values, config.label_names, strict=True))
    for path, caption in captions.items():
        labels = read_labels(path)
        if is_segmentation(path):  # which numbers its segments from 1
            labels = replace(labels, data=as_label_values(labels.data, config.label_values))
            labels = align(labels, like=read_image(cases[path].images[0]))
        view = view_of_images(caption, scan_if_readable(cases[path], like=labels), labels, {}, names)
        yield replace(view, background=config.label_values[0], truth_title="Prediction")
