"""Score predicted label maps against their references."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from densefield.datasets.cases import Dataset, background_of
from densefield.datasets.references import pair_files
from densefield.datasets.splits import Part
from densefield.evaluation.pairs import Evaluation, score_pairs
from densefield.evaluation.report import caption_example_cases, read_views, write_evaluation_page
from densefield.evaluation.scoring import Scorer
from densefield.evaluation.unseen import remarks_on_seen, select_unseen
from densefield.images.label_codes import Label, as_code, as_label
from densefield.images.voxel_size import checked_voxel_size
from densefield.metrics.case import BACKGROUND, Protocol, check_ignore_label, check_protocol, check_tolerance
from densefield.outputs.checks import check_outputs
from densefield.outputs.ledger import Ledger, noted_label_names, noted_splits
from densefield.outputs.progress import note
from densefield.outputs.tables import write_csv, write_json
from densefield.reports.pages import PAGE_FILE
from densefield.tiling.limits import checked_tile

_TABLE_FILE = "metrics.csv"
_SUMMARY_FILE = "summary.json"


def evaluate(
    predicted: str | Path,
    reference: str | Path,
    *,
    out: str | Path | None = None,
    labels: Iterable[Label] | None = None,
    ignore_label: Label | None = None,
    protocol: Protocol = "standard",
    tolerance: float | None = None,
    split: Part | None = None,
    only_predicted: bool = False,
    label_file: str | None = None,
    axes: str | None = None,
    voxel_size: Sequence[float] | None = None,
    tile: int | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> Evaluation:
    """Score a folder of predictions against a folder of references or a data set, or one file against another.

    Args:
        predicted: The predicted label maps. Every reference needs one.
        reference: The true label maps, whose spacing gives H95 its unit, or a data set.
        out: A folder for metrics.csv, summary.json and report.html. Without one nothing is written.
        labels: The labels to score. By default, the data set's regions, or else every value but the background in
            any of the maps. "1+2" is a region of two labels.
        ignore_label: Voxels with this value in the reference count in no metric.
        protocol: "wmh" follows the WMH Segmentation Challenge.
        tolerance: That of the surface Dice, in millimetres. By default two voxels of a reference's finest axis.
        split: Which cases of a data set. By default those that have a prediction, less any that the model was
            trained or validated on, which "all" scores too.
        only_predicted: Leave out the references that have no prediction, which are otherwise an error.
        label_file: The name of the label map in each subject's folder, or its column in a CSV.
        axes: For arrays that do not name theirs.
        voxel_size: In millimetres, slowest axis first, for references that state none.
        tile: Score in chunks of this many voxels a side, which gives no H95 and no lesion metrics. By default
            only maps that would not fit in memory are.
        overwrite: Whether to replace earlier results in `out`.

    Returns:
        An `Evaluation`, with `rows` for each case and label, and their `summary`. Overlaps are from 0 to 1, AVD is in
        percent, and distances are in `summary["distance_unit"]`.

    Example:
        scores = densefield.evaluate("predicted", "hippocampus/labelsTs")
        print(scores.summary["mean"]["dice"], scores.rows[0]["h95"])
    """
    label_codes = _checked_labels(labels)
    check_protocol(protocol, label_codes)
    check_tolerance(tolerance)
    noted = noted_splits(Path(predicted))
    pairs, dataset = pair_files(
        Path(predicted),
        Path(reference),
        label_file=label_file,
        split=split,
        only_predicted=only_predicted,
        known_splits=noted,
    )
    label_codes = label_codes or list(dataset.regions) or None
    selection = select_unseen(pairs, dataset, noted, split)
    pairs = selection.pairs
    dataset = dataset.numbered_as(noted_label_names(Path(predicted)))
    ignored_code = dataset.ignored(ignore_label)
    check_ignore_label(ignored_code, label_codes)
    background = background_of(dataset.label_names) or BACKGROUND
    if protocol == "wmh" and background != BACKGROUND:
        raise ValueError(
            f"The background of {reference} is {as_label(background)}, but the wmh protocol needs it to be "
            f"{BACKGROUND}. Use the standard protocol."
        )
    if out is not None:
        _check_folder(Path(out), Path(reference), pairs, overwrite=overwrite)

    scorer = Scorer(
        labels=label_codes,
        background=background,
        ignore_label=ignored_code,
        protocol=protocol,
        tolerance=tolerance,
        axes=axes,
        voxel_size=checked_voxel_size(voxel_size),
        structures=dataset.structures,
        tile=checked_tile(tile),
        progress=progress,
    )
    evaluation = score_pairs(scorer, pairs, dataset.classes, predicted, reference, label_names=dataset.names)
    evaluation.summary["seen_by_model"] = selection.seen
    evaluation.summary["left_out_as_seen"] = selection.left_out
    for remark in remarks_on_seen(selection.seen, selection.left_out):
        note(remark, show=progress)
    if out is not None:
        with Ledger(Path(out)).recording(_output_files(Path(out))):
            _write_results(Path(out), evaluation, pairs, dataset, scorer)
    return evaluation


def _checked_labels(labels: Iterable[Label] | None) -> list[int] | None:
    """Return the labels' codes in ascending order, or None if every label is to be scored."""
    if labels is None:
        return None
    codes = set()
    if isinstance(labels, Iterable) and not isinstance(labels, str):
        codes = {as_code(label) for label in labels}
    if not codes:
        raise ValueError(
            f"The labels are {labels!r}; expected one or more in a list, such as [1, 2]. "
            "Leave them out to score every label."
        )
    return sorted(codes)


def _check_folder(folder: Path, reference: Path, pairs: Iterable[tuple[str, Path, Path]], *, overwrite: bool) -> None:
    inputs = [reference]
    for _, predicted_file, reference_file in pairs:
        inputs += [predicted_file, reference_file]
    check_outputs(_output_files(folder), inputs=inputs, overwrite=overwrite, ledger=Ledger(folder))


def _output_files(folder: Path) -> list[Path]:
    return [folder / name for name in (_TABLE_FILE, _SUMMARY_FILE, PAGE_FILE)]


def _write_results(
    folder: Path, evaluation: Evaluation, pairs: Iterable[tuple[str, Path, Path]], dataset: Dataset, scorer: Scorer
) -> None:
    rows = evaluation.rows
    summary = evaluation.summary
    (folder / PAGE_FILE).unlink(missing_ok=True)  # an earlier page would pass for that of the new tables
    write_csv(folder / _TABLE_FILE, rows, columns=evaluation.columns)
    write_json(folder / _SUMMARY_FILE, summary)

    drawable_rows = [row for row in rows if row["case"] not in summary["scored_in_chunks"]]
    labels = list(dict.fromkeys(as_code(row["label"]) for row in rows))
    scorer = replace(scorer, background=as_code(summary["background"]))
    views = read_views(caption_example_cases(drawable_rows), pairs, dataset, scorer, labels)
    write_evaluation_page(folder / PAGE_FILE, rows, summary, dataset.names, views)
