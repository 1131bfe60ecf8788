"""The `refine` and `tune` commands, whose options are the fields of their settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from densefield.cli.allocator import importing_libraries
from densefield.cli.app import (
    COMMON,
    Axes,
    Channels,
    Device,
    Format,
    LabelFile,
    Overwrite,
    Scheduler,
    Subject,
    Switch,
    Tile,
    Typed,
    VoxelSize,
    app,
    heading,
    only_typed,
    resumable,
)
from densefield.refinement.options import Kind, RefineCRFOptions, UnaryOptions
from densefield.tuning.options import Metric, SearchOptions


@dataclass(frozen=True, kw_only=True)
class _SearchOptions(SearchOptions):
    trials: Annotated[int | None, COMMON] = None
    metric: Annotated[Metric, COMMON] = SearchOptions.metric


_UNARY = UnaryOptions()
_KERNELS = RefineCRFOptions()
_SEARCH = _SearchOptions()
_FAIR_R2 = 0.5
_VoxelSize = Annotated[VoxelSize, Parameter(name=("--voxel-size", "--spacing"))]
_KindOption = Annotated[Kind, Parameter(help="What the prediction holds. It is never guessed.")]
# One value each time, so that it cannot swallow a PREDICTION that follows it.
_Images = Annotated[list[Path] | None, Parameter(name=("--image", "--images"), consume_multiple=False)]


@app.command(sort_key=4)
def refine(
    prediction: Path,
    /,
    *,
    out: Path,
    image: _Images = None,
    kind: _KindOption = "probabilities",
    settings: Path | None = None,
    probabilities: Switch = False,
    voxel_size: _VoxelSize = None,
    channels: Channels = None,
    axes: Axes = None,
    format: Format = None,
    tile: Tile = None,
    scheduler: Scheduler = None,
    unary: Annotated[UnaryOptions, heading("Prediction")] = _UNARY,
    kernels: Annotated[RefineCRFOptions, heading("CRF")] = _KERNELS,
    device: Device = None,
    overwrite: Overwrite = False,
    typed: Typed = (),
) -> None:
    """Refine any model's output with a CRF. Whatever you do not set is chosen from the data.

    Example: densefield refine nnunet_output --image imagesTs --out refined

    Parameters
    ----------
    prediction
        A model's output: an image file or nnU-Net's .npz, or a folder of them.
    out
        The label map to write, or a folder for them.
    image
        The scan, or a folder or data set of scans under the predictions' names. Repeat it for more channels.
    settings
        A TOML file of the prediction's and the CRF's options, such as tune writes. What you type overrides it.
    probabilities
        Also write the refined probabilities, to a subfolder.
    """
    with importing_libraries():
        from densefield.refinement.refine_files import refine_files
        from densefield.refinement.settings import describe

    results = refine_files(
        prediction,
        image,
        out=out,
        kind=kind,
        spacing=voxel_size,
        settings=settings,
        probabilities=probabilities,
        channels=channels,
        axes=axes,
        format=format,
        tile=tile,
        scheduler=scheduler,
        device=device,
        overwrite=overwrite,
        **only_typed(typed, unary, kernels),
    )
    descriptions = {describe(result.settings) for result in results}
    if len(descriptions) == 1:
        print(descriptions.pop())
    upsampled = sum(result.was_upsampled for result in results)
    if upsampled:
        print(f"Upsampled {upsampled} coarse prediction(s), each of which is taken to cover its whole image.")
    changed = sum(result.changed for result in results)
    voxels = sum(result.voxels for result in results)
    crf = "The CRF"
    if results[0].settings.threshold != UnaryOptions.threshold:
        crf = "After the threshold, the CRF"
    print(f"Wrote {len(results)} label map(s) to {out}. {crf} changed {changed:,} of {voxels:,} voxels.")
    if not settings:
        print("densefield tune finds better settings from labelled cases, and tells whether the CRF helps.")


@app.command(sort_key=5)
def tune(
    predictions: Path,
    /,
    *,
    labels: Path,
    out: Path,
    images: _Images = None,
    kind: _KindOption = "probabilities",
    voxel_size: _VoxelSize = None,
    label_file: LabelFile = None,
    channels: Channels = None,
    axes: Axes = None,
    subject: Subject = None,
    search: Annotated[_SearchOptions, heading("Search")] = _SEARCH,
    unary: Annotated[UnaryOptions, heading("Predictions")] = _UNARY,
    kernels: Annotated[RefineCRFOptions, heading("CRF: what you set is not searched")] = _KERNELS,
    resume: Switch = False,
    device: Device = None,
    overwrite: Overwrite = False,
    typed: Typed = (),
) -> None:
    """Search for the best CRF for a model's outputs, and tell whether it helps.

    Example: densefield tune outputs --labels labels --images scans --out tuned

    Parameters
    ----------
    predictions
        A folder of outputs for scans that the model was not trained on, or one file.
    labels
        The true label maps, under the predictions' names, or a data set.
    out
        The folder for settings.toml, report.html, the trials and their explanation.
    images
        A folder or data set of the scans, under the predictions' names. Repeat it for more channels.
    resume
        Go on with the search in --out.
    """
    from densefield.options.files import SETTINGS_FILE
    from densefield.refinement.settings import describe
    from densefield.reports.pages import PAGE_FILE
    from densefield.reports.tables import print_table
    from densefield.tuning.report import candidates_table
    from densefield.tuning.tune import SHAP_PICTURE, tune

    options = only_typed(typed, search, unary, kernels)
    with resumable():
        tuning = tune(
            predictions,
            labels,
            images,
            out=out,
            kind=kind,
            spacing=voxel_size,
            label_file=label_file,
            channels=channels,
            axes=axes,
            subject=subject,
            resume=resume,
            overwrite=overwrite,
            device=device,
            **options,
        )
    print_table(candidates_table(tuning.summary))
    print()
    print(f"{tuning.verdict}\n\n{describe(tuning.settings)}\nThe settings are in {out / SETTINGS_FILE}.")
    print(_about_shap_plot(tuning.summary, out / SHAP_PICTURE))
    print(f"The report is {out / PAGE_FILE}")


def _about_shap_plot(summary: Mapping[str, Any], picture: Path) -> str:
    if summary["unexplained"]:
        return f"There is no SHAP plot: {summary['unexplained']}."
    r2 = summary["shap"]["r2"]
    if r2 < _FAIR_R2:
        return f"{picture} is only a rough guide to which of them mattered: its R² is {r2:.2f}."
    return f"{picture} shows which of them mattered."
