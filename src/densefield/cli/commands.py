"""The commands with few options. Each imports its job when it runs, so that `--help` loads no torch."""

import sys
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from densefield.cli.allocator import importing_libraries
from densefield.cli.app import (
    HARDWARE,
    LARGE,
    Axes,
    Channels,
    Device,
    LabelFile,
    Overwrite,
    Scheduler,
    Split,
    Subject,
    Switch,
    Tile,
    VoxelSize,
    app,
)
from densefield.options.base import Labelled, Precision


@app.command(sort_key=0)
def demo(
    *, out: Path | None = None, minutes: float | None = None, device: Device = None, overwrite: Overwrite = False
) -> None:
    """Learn a generated phantom from strokes, with and without the CRF, and draw the results.

    Example: densefield demo --out demo

    Parameters
    ----------
    out
        The folder to write. By default a new one, named densefield-demo.
    minutes
        How long to train the two models together, in minutes. By default each takes 300 steps.
    """
    from densefield.cli.demo import ONE_SEED, PICTURE_FILE, run_demo
    from densefield.evaluation.report import means_table
    from densefield.outputs.checks import unused_folder
    from densefield.reports.pages import PAGE_FILE
    from densefield.reports.tables import print_table

    folder = out or unused_folder("densefield-demo")
    evaluations = run_demo(folder, minutes=minutes, device=device, overwrite=overwrite)
    for title, scores in evaluations.items():
        print(f"\n{title}")
        print_table(means_table(scores.summary))
    print(ONE_SEED)
    print(f"The picture is {folder / PICTURE_FILE}")
    print(f"The report is {folder / PAGE_FILE}")


@app.command(sort_key=2)
def predict(
    run: Path,
    /,
    *inputs: Annotated[Path, Parameter(required=True)],
    out: Path,
    probabilities: Switch = False,
    no_crf: Switch = False,
    no_postprocess: Switch = False,
    mirror: Switch = False,
    precision: Annotated[Precision | None, HARDWARE] = None,
    split: Split = None,
    channels: Channels = None,
    axes: Axes = None,
    voxel_size: VoxelSize = None,
    allow_unusual: Switch = False,
    format: str | None = None,
    tile: Tile = None,
    scheduler: Scheduler = None,
    device: Device = None,
    overwrite: Overwrite = False,
) -> None:
    """Segment scans with a trained model.

    Example: densefield predict run hippocampus/imagesTs --out predicted

    Parameters
    ----------
    run
        The folder that train wrote.
    inputs
        The scans to segment: images, folders of them, or data sets.
    out
        The folder for the label maps or, for one scan, a file.
    probabilities
        Also write each label's probability, to a subfolder.
    no_crf
        Use the network alone, without its CRF.
    no_postprocess
        Keep every connected component, even of labels for which training chose to keep only the largest.
    mirror
        Average over flips of each scan, which takes up to 8 times as long. The model must be trained with --mirror.
    precision
        The network's number format. By default bf16 for a large scan on a device that has it, and otherwise float32.
    split
        Which cases of a data set to segment. By default its test cases, or else those that train held out, or all.
    allow_unusual
        Segment a scan even if its intensities, voxel size or field of view are far from the training scans'.
    format
        The results' format: zarr, hdf5, tiff, ome-tiff, nifti, seg.nrrd, dicom-seg or any suffix.
        By default that of each scan. 'masks' adds a file for each label.
    """
    with importing_libraries():
        from densefield.prediction.predict import predict

    written = predict(
        run,
        inputs,
        out=out,
        probabilities=probabilities,
        crf=not no_crf,
        postprocess=not no_postprocess,
        mirror=mirror,
        precision=precision,
        split=split,
        channels=channels,
        axes=axes,
        voxel_size=voxel_size,
        allow_unusual=allow_unusual,
        format=format,
        tile=tile,
        scheduler=scheduler,
        device=device,
        overwrite=overwrite,
    )
    print(f"Wrote {len(written)} label map(s) to {out}")
    if written != [out]:
        print("There, measurements.csv has their sizes, and measurements.html shows the least trusted.")


@app.command(sort_key=3)
def evaluate(
    predicted: Path,
    reference: Path,
    /,
    *,
    out: Path,
    labels: list[str] | None = None,
    ignore_label: str | None = None,
    protocol: Literal["standard", "wmh"] = "standard",
    tolerance: float | None = None,
    split: Split = None,
    only_predicted: Switch = False,
    label_file: LabelFile = None,
    axes: Axes = None,
    voxel_size: VoxelSize = None,
    tile: Annotated[int | None, LARGE] = None,
    overwrite: Overwrite = False,
) -> None:
    """Score label maps against their references.

    Example: densefield evaluate predicted hippocampus/labelsTs --out scores

    Parameters
    ----------
    predicted
        A folder of predicted label maps, or one file.
    reference
        The true label maps, under the same case names, or a data set.
    out
        The folder for metrics.csv, summary.json and report.html.
    labels
        The label values, or colours such as '#ff0000', to score. By default all but the background.
    ignore_label
        Voxels with this value in the reference count in no metric. By default any that the data set declares.
    protocol
        How to score. 'wmh' follows the WMH Segmentation Challenge, which leaves label 2 out.
    tolerance
        How far apart two boundaries may be and still match in the surface Dice, in millimetres.
        By default two voxels of the finest axis.
    split
        Which cases of a data set to score. By default those that have a prediction and did not train the model.
    only_predicted
        Leave out the references that have no prediction, which are otherwise an error.
    tile
        Score in tiles of this many voxels a side, which gives no distances and no lesion metrics.
        By default only if memory is short.
    """
    from densefield.evaluation.evaluate import evaluate
    from densefield.evaluation.report import evaluation_tables
    from densefield.reports.tables import print_table

    scores = evaluate(
        predicted,
        reference,
        out=out,
        labels=labels,
        ignore_label=ignore_label,
        protocol=protocol,
        tolerance=tolerance,
        split=split,
        only_predicted=only_predicted,
        label_file=label_file,
        axes=axes,
        voxel_size=voxel_size,
        tile=tile,
        overwrite=overwrite,
    )
    for table in evaluation_tables(scores.summary):
        print_table(table)
    chunked = scores.summary["scored_in_chunks"]
    if chunked:
        print(f"{len(chunked)} case(s) were scored in chunks, which gives no H95 and no lesion metrics.")
    print(f"Wrote metrics.csv, summary.json and report.html to {out}")


@app.command(sort_key=6)
def simulate(
    *volumes: Annotated[Path, Parameter(required=True)],
    out: Path,
    noise: float = 100.0,
    salt_and_pepper: float = 0.05,
    rings: float = 30.0,
    seed: int = 0,
    voxel_size: VoxelSize = None,
    overwrite: Overwrite = False,
) -> None:
    """Make a training set by corrupting binary volumes.

    Example: densefield simulate berea.tif ketton.tif --out rocks

    Parameters
    ----------
    volumes
        3D images of two values each, such as 0 and 255. Each gives the data set equally many slices.
    out
        The folder for the data set.
    noise
        The standard deviation of Gaussian noise, in grey levels from 0 to 255.
    salt_and_pepper
        The fraction of voxels set to 0 or 255, half of them to each.
    rings
        The amplitude of ring artefacts, in grey levels from 0 to 255.
    seed
        The random seed. The same one gives the same files.
    """
    from densefield.simulation.simulate import simulate

    dataset = simulate(
        volumes,
        out,
        noise=noise,
        salt_and_pepper=salt_and_pepper,
        rings=rings,
        seed=seed,
        voxel_size=voxel_size,
        overwrite=overwrite,
    )
    print(f"Wrote {len(dataset.cases)} case(s) to {out}")


@app.command(sort_key=0.5)
def check(
    dataset: Path,
    /,
    *,
    out: Path | None = None,
    label_file: LabelFile = None,
    channels: Channels = None,
    axes: Axes = None,
    voxel_size: VoxelSize = None,
    subject: Subject = None,
    ignore_label: str | None = None,
    labelled: Labelled = "auto",
    allow_unusual: Switch = False,
    overwrite: Overwrite = False,
) -> None:
    """List every problem in a data set, summarise it, and draw its cases.

    Example: densefield check lesions

    Parameters
    ----------
    dataset
        A folder with imagesTr and labelsTr, with images and labels or masks, or with a folder for each subject.
        It may also be the Oxford Pet's folder, or a CSV of cases.
    out
        The folder for the report and the contact sheet. By default a new one, named densefield-check.
    ignore_label
        The value, or a colour such as '#ffffff', that marks unlabelled voxels in the label maps.
        By default any that the data set declares.
    labelled
        Which voxels the masks label. 'slices' takes slices that hold only 0 as unlabelled.
        'all' says that the masks are complete, even if they look like strokes or a few slices, which 'auto' refuses.
    allow_unusual
        Accept a scan whose intensities, voxel size or field of view are far from those of the others.
    """
    from densefield.checking.check import SHEET, check
    from densefield.checking.problem import abridged
    from densefield.outputs.checks import unused_folder
    from densefield.reports.pages import PAGE_FILE

    out = out or unused_folder("densefield-check")
    result = check(
        dataset,
        out=out,
        label_file=label_file,
        channels=channels,
        axes=axes,
        subject=subject,
        voxel_size=voxel_size,
        ignore_label=ignore_label,
        labelled=labelled,
        allow_unusual=allow_unusual,
        overwrite=overwrite,
    )
    width = max(map(len, result.summary))
    for heading, line in result.summary.items():
        print(f"  {heading:{width}}  {line}")
    warnings = [problem for problem in result.problems if not problem.is_error]
    for title, problems in {"error(s)": result.errors, "warning(s)": warnings}.items():
        if problems:
            print(f"\n{len(problems):,} {title}:")
            for line in abridged(problems):
                print(f"- {line}")
    print(f"\nLook over the overlays in {out / SHEET}. {out / PAGE_FILE} has more, and every problem.")
    if result.errors:
        sys.exit("densefield: the errors above must be mended before training.")
    print("Nothing stands in the way of training.")
