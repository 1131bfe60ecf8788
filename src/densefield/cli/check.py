"""The `check` command."""

import sys
from pathlib import Path

from densefield.cli.app import Axes, Channels, LabelFile, Overwrite, app


@app.command(sort_key=0.5)
def check(
    dataset: Path,
    /,
    *,
    out: Path | None = None,
    label_file: LabelFile = None,
    channels: Channels = None,
    axes: Axes = None,
    ignore_label: str | None = None,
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
        A value or colour in the label maps that marks voxels with no known label.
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
        ignore_label=ignore_label,
        overwrite=overwrite,
    )
    width = max(map(len, result.summary))
    for heading, line in result.summary.items():
        print(f"  {heading:{width}}  {line}")
    warnings = [problem for problem in result.problems if not problem.is_error]
    for title, problems in (("error(s)", result.errors), ("warning(s)", warnings)):
        if problems:
            print(f"\n{len(problems):,} {title}:", *abridged(problems), sep="\n- ")
    print(f"\nLook over the overlays in {out / SHEET}. {out / PAGE_FILE} has more, and every problem.")
    if result.errors:
        sys.exit("densefield: the errors above must be mended before training.")
    print("Nothing stands in the way of training.")
