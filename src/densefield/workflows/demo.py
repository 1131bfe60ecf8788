"""The whole job on a generated phantom, small enough for a laptop."""

from pathlib import Path
from shutil import copytree
from tempfile import TemporaryDirectory

from densefield.datasets import load_case, open_dataset, write_phantom_dataset
from densefield.images import read_labels
from densefield.reports.slices import plot_comparison
from densefield.workflows.evaluate import Evaluation, evaluate
from densefield.workflows.outputs import check_outputs
from densefield.workflows.predict import predict
from densefield.workflows.train import train

PICTURE_FILE = "comparison.png"


def demo(out: Path, *, minutes: float, device: str | None = None, overwrite: bool = False) -> dict[str, Evaluation]:
    """Generate, train, predict, score and draw. Returns the scores before and after the CRF."""
    data, run = out / "data", out / "run"
    check_outputs([out / PICTURE_FILE], inputs=[], overwrite=overwrite)
    if not overwrite and out.is_dir() and any(out.iterdir()):
        raise FileExistsError(f"{out} is not empty. Pass --overwrite to write into it, or choose another --out.")
    with TemporaryDirectory() as fresh:  # the generator itself never overwrites
        write_phantom_dataset(Path(fresh, "data"))
        copytree(Path(fresh, "data"), data, dirs_exist_ok=True)
    model = train(data, run, minutes=minutes, device=device, overwrite=overwrite)

    shown = load_case(open_dataset(data).test_cases[0])
    assert shown.labels is not None
    image, masks = shown.image, {"Truth": shown.labels.data[0]}
    scores = {}
    for title, name, crf in (("CNN", "cnn", False), ("CNN + CRF", "crf", True)):
        predicted = out / f"predicted-{name}"
        files = predict(run, data / "imagesTs", out=predicted, crf=crf, device=device, overwrite=overwrite)
        scores[title] = evaluate(predicted, data / "labelsTs", out=out / f"scores-{name}", overwrite=overwrite)
        masks[title] = read_labels(files[0]).data[0]
    names = dict(zip(model.description.label_values, model.description.label_names, strict=True))
    plot_comparison(out / PICTURE_FILE, image.data[0], masks, names, image.spacing)
    return scores
