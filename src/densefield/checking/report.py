"""What a data set holds, in a few lines, a table and a page."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.colors import to_hex

from densefield.checking.contact_sheet import Thumbnail
from densefield.checking.findings import Findings
from densefield.checking.images import is_colour, usual_cases
from densefield.checking.labels import voxels_by_label
from densefield.datasets.cases import Dataset
from densefield.images.image import RGB
from densefield.images.label_codes import as_label
from densefield.reports.figures import label_colours
from densefield.reports.pages import as_jpeg_url, write_page

_MOST_LABELS_LISTED = 40


def summarize_dataset(dataset: Dataset, findings: Findings) -> dict[str, str]:
    """Lines by their heading. Sizes are slowest axis first, as the options of `train` are."""
    cases = findings.cases
    splits = Counter(split for split, _ in dataset.by_split)
    subjects = {case.subject for case in dataset.every_case} - {None}
    lines = {"cases": ", ".join(f"{count:,} {split}" for split, count in splits.items()) or "none"}
    lines["cases"] += f"; {len(subjects):,} subjects" * bool(subjects)
    lines |= {"read as": dataset.reading} if dataset.reading else {}
    if not cases:
        return lines
    alike, count = usual_cases(cases)
    lines["channels"] = ", ".join(dataset.channel_names or RGB * is_colour(cases)) or str(count)
    order = f" ({', '.join('zyx'[-len(alike[0].shape) :])})"
    lines["shape"] = _spread([case.shape for case in alike]) + order
    spacings = [case.spacing for case in alike if case.spacing]
    unit = next((f" {case.unit}" for case in alike if case.unit), "")
    lines["spacing"] = _spread(spacings, unit) + order if spacings else "not stated"
    voxels = voxels_by_label(cases)
    for place, value in enumerate(findings.label_values[:_MOST_LABELS_LISTED]):
        name = findings.label_names.get(value, "" if place else "background")
        holders = sum(value in case.structures for case in cases)
        share = f"{100 * voxels[value] / voxels.total():.3g}% of voxels, in {holders:,} case(s)"
        lines[f"label {as_label(value)}"] = f"{name}: {share}" if name else share
    if (rest := len(findings.label_values) - _MOST_LABELS_LISTED) > 0:
        lines["other labels"] = f"{rest:,}"
    return lines


def case_rows(dataset: Dataset, findings: Findings) -> list[dict[str, Any]]:
    """A row for each case, with the voxels of each label."""
    read, kinds = {case.name: case for case in findings.cases}, _kinds_by_case(findings)
    rows = []
    for split, case in dataset.by_split:
        row: dict[str, Any] = {
            "case": case.name,
            "split": split,
            "subject": case.subject,
            "problems": "; ".join(kinds.get(case.name, ())),
        }
        if found := read.get(case.name):
            row |= {"channels": len(found.minima), "shape": _by(found.shape), "spacing": _by(found.spacing or ())}
            row |= {"unit": found.unit}
            for value in findings.label_values[:_MOST_LABELS_LISTED] if found.structures else ():
                row[f"voxels of {as_label(value)}"] = found.structures[value].voxels if value in found.structures else 0
        rows.append(row)
    return rows


def write_dataset_page(
    path: Path,
    name: str,
    findings: Findings,
    summary: Mapping[str, str],
    rows: Sequence[Mapping[str, Any]],
    thumbnails: Mapping[str, Thumbnail],
) -> None:
    colours, kinds = label_colours(findings.label_values[1:]), {row["case"]: row["problems"] for row in rows}
    write_page(
        path,
        "check.html",
        title=f"Check of {name}",
        errors=[problem for problem in findings.problems if problem.is_error],
        warnings=[problem for problem in findings.problems if not problem.is_error],
        summary=summary,
        swatches={f"label {as_label(value)}": to_hex(tuple(colour)) for value, colour in colours.items()},
        pictures=[(case, as_jpeg_url(small.drawn(colours)), kinds[case]) for case, small in thumbnails.items()],
        case_count=len(rows),
    )


def _kinds_by_case(findings: Findings) -> dict[str, dict[str, None]]:
    kinds: dict[str, dict[str, None]] = {}
    for problem in findings.problems:
        for name in problem.cases:
            kinds.setdefault(name, {})[problem.kind] = None
    return kinds


def _spread(sizes: Sequence[Sequence[float]], unit: str = "") -> str:
    least, median, most = (_by(row) for row in np.percentile(sizes, (0, 50, 100), axis=0, method="nearest").tolist())
    return least + unit if least == most else f"median {median}{unit}, from {least} to {most}"


def _by(sizes: Sequence[float]) -> str:
    return "×".join(f"{size:.4g}" if isinstance(size, float) else str(size) for size in sizes)
