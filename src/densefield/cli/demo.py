"""The whole job on a generated phantom, small enough for a laptop: learning from strokes, with and without the CRF."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from shutil import copytree
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from densefield.cli.demo_picture import draw_comparison
from densefield.datasets.cases import Dataset
from densefield.datasets.layouts import open_dataset
from densefield.datasets.loading import load_case
from densefield.datasets.phantom import write_phantom_dataset
from densefield.datasets.strokes import draw_strokes, write_sparse_dataset
from densefield.evaluation.evaluate import evaluate
from densefield.evaluation.pairs import Evaluation
from densefield.evaluation.report import caption_example_cases, dice_by_case, means_table
from densefield.images.labels import read_labels
from densefield.model.model import Model
from densefield.outputs.checks import check_outputs
from densefield.outputs.ledger import Ledger
from densefield.prediction.predict import predict
from densefield.reports.figures import save_figure
from densefield.reports.overlays import CaseView
from densefield.reports.pages import PAGE_FILE
from densefield.reports.plots import Paired
from densefield.reports.report import write_report
from densefield.reports.scans import view_of_images
from densefield.training.checkpoint import read_checkpoint
from densefield.training.options import LABELLED_ONLY
from densefield.training.report import run_evolutions, run_pictures
from densefield.training.train import train

PICTURE_FILE = "comparison.png"
ONE_SEED = "Each model was trained once, and another seed moves its Dice too. densefield compare allows for that."
_WITHOUT = "Without the CRF"
_WITH = "With the CRF"
# A number of steps and a network of a fixed size, so that a slow machine takes longer and learns as much.
_BUDGET = {"steps": 300, "filters": 8, "patch_size": (16, 32, 32)}


class _Arm(NamedTuple):
    run: str
    suffix: str  # of its folders of predictions and scores
    options: dict[str, Any]


# On this phantom, the loss on the strokes alone is the best recipe without a CRF.
_ARMS = {_WITHOUT: _Arm("run-cnn", "cnn", {"crf": "none", **LABELLED_ONLY}), _WITH: _Arm("run", "crf", {})}


def run_demo(
    out: Path, *, minutes: float | None = None, device: str | None = None, overwrite: bool = False
) -> dict[str, Evaluation]:
    """Generate, train, predict, score and draw. Returns the scores without and with the CRF."""
    pages = [out / PICTURE_FILE, out / PAGE_FILE]
    ledger = Ledger(out)
    check_outputs(pages, inputs=[], overwrite=overwrite, ledger=ledger)
    if not overwrite and out.is_dir() and any(out.iterdir()):
        raise FileExistsError(f"{out} is not empty. Pass --overwrite to write into it, or choose another --out.")
    strokes_table = _write_data(out, ledger, overwrite=overwrite)
    (out / PAGE_FILE).unlink(missing_ok=True)  # it would pass for that of the new run
    budget: dict[str, Any] = _BUDGET
    if minutes is not None:
        budget = {"minutes": minutes / len(_ARMS)}

    data = out / "data"
    models = {}
    files = {}
    scores = {}
    for title, arm in _ARMS.items():
        run = out / arm.run
        predicted = out / f"predicted-{arm.suffix}"
        models[title] = train(strokes_table, run, device=device, overwrite=overwrite, **budget, **arm.options)
        files[title] = predict(run, data / "imagesTs", out=predicted, device=device, overwrite=overwrite)
        scores[title] = evaluate(predicted, data, out=out / f"scores-{arm.suffix}", overwrite=overwrite)

    dataset = open_dataset(data)
    with ledger.recording(pages):
        save_figure(out / PICTURE_FILE, _draw_training_case(dataset, open_dataset(strokes_table), models))
        _write_page(out / PAGE_FILE, out / _ARMS[_WITH].run, dataset, files, scores)
    return scores


def _write_data(out: Path, ledger: Ledger, *, overwrite: bool) -> Path:
    """Write the phantom with its full masks, and strokes for its training cases. Return the table of those."""
    random = np.random.default_rng(0)
    with TemporaryDirectory() as scratch:  # the generators themselves never overwrite
        write_phantom_dataset(Path(scratch, "data"))
        phantom = replace(open_dataset(Path(scratch, "data")), test_cases=())
        table = write_sparse_dataset(
            phantom, Path(scratch, "strokes"), lambda labels, unlabelled: draw_strokes(labels, unlabelled, random)
        )
        files = [out / path.relative_to(scratch) for path in Path(scratch).rglob("*") if path.is_file()]
        check_outputs(files, inputs=[], overwrite=overwrite, ledger=ledger)
        with ledger.recording(files):
            copytree(scratch, out, dirs_exist_ok=True)
        return out / table.relative_to(scratch)


def _draw_training_case(dense: Dataset, sparse: Dataset, models: Mapping[str, Model]) -> Figure:
    shown = load_case(dense.cases[0])
    strokes = load_case(sparse.cases[0]).labels
    assert shown.labels is not None
    assert strokes is not None
    # Label 0 is drawn clear, so the background's strokes change places with the unlabelled voxels.
    spare = sparse.ignore_label
    assert spare is not None
    values = strokes.data[0].astype(int)
    visible_strokes = np.select([values == spare, values == 0], [0, spare], values)
    masks = {"Truth, never shown": shown.labels.data[0], "Strokes": visible_strokes}
    for title, model in models.items():
        masks[title] = model.predict(shown.image).labels.data[0]
    names = dense.label_names | {spare: "background stroke"}
    return draw_comparison(shown.image.data[0], masks, names, shown.image.spacing)


def _write_page(
    path: Path, folder: Path, dataset: Dataset, files: Mapping[str, list[Path]], scores: Mapping[str, Evaluation]
) -> None:
    """`folder` is that of the run with the CRF. `files` are the predictions, in the order of the test cases."""

    def view(name: str, caption: str) -> CaseView:
        index = [case.name for case in dataset.test_cases].index(name)
        loaded = load_case(dataset.test_cases[index])
        assert loaded.labels is not None
        predictions = {title: read_labels(paths[index]) for title, paths in files.items()}
        return view_of_images(caption, loaded.image, loaded.labels, predictions, dataset.label_names)

    run, tensors = read_checkpoint(folder)
    dice = {title: evaluation.summary["mean"]["dice"] for title, evaluation in scores.items()}
    before = list(dice_by_case(scores[_WITHOUT].rows).values())
    after = list(dice_by_case(scores[_WITH].rows).values())
    write_report(
        path,
        title="The densefield demo",
        verdict=(
            f"From strokes on {run.coverage.labelled_share:.1%} of the voxels of a generated phantom, the mean Dice on "
            f"{len(after)} unseen cases is {dice[_WITH]:.3f} with the CRF, and {dice[_WITHOUT]:.3f} without."
        ),
        remarks=[f"The scores are against full masks, which training never saw. {ONE_SEED}"],
        tables=[replace(means_table(evaluation.summary), title=title) for title, evaluation in scores.items()],
        pairs=[Paired(arm=_WITH, baseline=_WITHOUT, metric="Dice", before=before, after=after)],
        cases=(view(name, caption) for name, caption in caption_example_cases(scores[_WITH].rows).items()),
        pictures=run_pictures(folder),
        evolutions=run_evolutions(tensors["snapshots"], run),
    )
