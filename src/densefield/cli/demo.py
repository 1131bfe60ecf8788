"""The whole job on a generated phantom, small enough for a laptop."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from shutil import copytree
from tempfile import TemporaryDirectory

from densefield.cli.demo_picture import draw_comparison
from densefield.datasets.cases import Dataset
from densefield.datasets.layouts import open_dataset
from densefield.datasets.loading import load_case
from densefield.datasets.phantom import write_phantom_dataset
from densefield.evaluation.case_views import view_of_images
from densefield.evaluation.evaluate import evaluate
from densefield.evaluation.pairs import Evaluation
from densefield.evaluation.report import caption_example_cases, dice_by_case, means_table
from densefield.images.labels import read_labels
from densefield.outputs.checks import check_outputs
from densefield.outputs.ledger import Ledger
from densefield.prediction.predict import predict
from densefield.reports.figures import save_figure
from densefield.reports.overlays import CaseView
from densefield.reports.pages import PAGE_FILE
from densefield.reports.plots import Paired
from densefield.reports.report import write_report
from densefield.training.checkpoint import read_checkpoint
from densefield.training.report import JOINT_TRAINING_CAVEAT, run_evolutions, run_pictures
from densefield.training.train import train

PICTURE_FILE = "comparison.png"
_BEFORE = "CNN"
_AFTER = "CNN + CRF"


def run_demo(out: Path, *, minutes: float, device: str | None = None, overwrite: bool = False) -> dict[str, Evaluation]:
    """Generate, train, predict, score and draw. Returns the scores before and after the CRF."""
    data = out / "data"
    run = out / "run"
    pages = [out / PICTURE_FILE, out / PAGE_FILE]
    ledger = Ledger(out)
    check_outputs(pages, inputs=[], overwrite=overwrite, ledger=ledger)
    if not overwrite and out.is_dir() and any(out.iterdir()):
        raise FileExistsError(f"{out} is not empty. Pass --overwrite to write into it, or choose another --out.")
    with TemporaryDirectory() as scratch:  # the generator itself never overwrites
        fresh = Path(scratch, "data")
        write_phantom_dataset(fresh)
        data_files = [data / path.relative_to(fresh) for path in fresh.rglob("*") if path.is_file()]
        check_outputs(data_files, inputs=[], overwrite=overwrite, ledger=ledger)
        with ledger.recording(data_files):
            copytree(fresh, data, dirs_exist_ok=True)
    (out / PAGE_FILE).unlink(missing_ok=True)  # it would pass for that of the new run
    model = train(data, run, minutes=minutes, device=device, overwrite=overwrite)

    scores = {}
    files = {}
    for title, name, crf in ((_BEFORE, "cnn", False), (_AFTER, "crf", True)):
        predicted = out / f"predicted-{name}"
        files[title] = predict(run, data / "imagesTs", out=predicted, crf=crf, device=device, overwrite=overwrite)
        scores[title] = evaluate(predicted, data, out=out / f"scores-{name}", overwrite=overwrite)

    dataset = open_dataset(data)
    shown = load_case(dataset.test_cases[0])
    assert shown.labels is not None
    masks = {"Truth": shown.labels.data[0]}
    for title, paths in files.items():
        masks[title] = read_labels(paths[0]).data[0]
    names = dict(zip(model.description.label_values, model.description.label_names, strict=True))
    with ledger.recording(pages):
        save_figure(out / PICTURE_FILE, draw_comparison(shown.image.data[0], masks, names, shown.image.spacing))
        _write_page(out / PAGE_FILE, run, dataset, files, scores)
    return scores


def _write_page(
    path: Path, folder: Path, dataset: Dataset, files: Mapping[str, list[Path]], scores: Mapping[str, Evaluation]
) -> None:
    """`folder` is the run's. `files` are the predictions, in the order of the test cases."""

    def view(name: str, caption: str) -> CaseView:
        index = [case.name for case in dataset.test_cases].index(name)
        loaded = load_case(dataset.test_cases[index])
        assert loaded.labels is not None
        predictions = {title: read_labels(paths[index]) for title, paths in files.items()}
        return view_of_images(caption, loaded.image, loaded.labels, predictions, dataset.label_names)

    run, tensors = read_checkpoint(folder)
    summary = scores[_AFTER].summary
    before = list(dice_by_case(scores[_BEFORE].rows).values())
    after = list(dice_by_case(scores[_AFTER].rows).values())
    tables = []
    for title, evaluation in scores.items():
        tables.append(replace(means_table(evaluation.summary), title=f"Means of the {title}"))
    write_report(
        path,
        title="The densefield demo",
        verdict=(
            f"After {run.progress.step} steps, the model has a mean Dice of {summary['mean']['dice']:.3f} "
            f"on {summary['cases']} unseen cases of a generated phantom."
        ),
        remarks=[f"'{_BEFORE}' is the same model, stopped before its CRF. {JOINT_TRAINING_CAVEAT}"],
        tables=tables,
        pairs=[Paired(arm=_AFTER, baseline=_BEFORE, metric="Dice", before=before, after=after)],
        cases=(view(name, caption) for name, caption in caption_example_cases(scores[_AFTER].rows).items()),
        pictures=run_pictures(folder),
        evolutions=run_evolutions(tensors["snapshots"], run),
    )
