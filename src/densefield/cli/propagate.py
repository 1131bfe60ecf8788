"""The `propagate` command."""

from pathlib import Path

from densefield.cli.allocator import importing_libraries
from densefield.cli.app import Axes, Format, Overwrite, Switch, VoxelSize, app


@app.command(sort_key=0.25)
def propagate(
    image: Path,
    scribbles: Path,
    /,
    *,
    out: Path,
    unlabelled: str | None = None,
    probabilities: Switch = False,
    voxel_size: VoxelSize = None,
    axes: Axes = None,
    format: Format = None,
    overwrite: Overwrite = False,
) -> None:
    """Spread a few strokes over an image, with no training.

    Example: densefield propagate scan.nii.gz strokes.nii.gz --out mask.nii.gz

    Parameters
    ----------
    image
        A 2D or 3D image, or a folder of them.
    scribbles
        A label map with strokes of at least two labels, or a folder of them under the images' names.
    out
        The mask to write, or a folder for them.
    unlabelled
        The value or colour of the voxels that have no stroke. By default 0, or the commonest value if none is 0.
    probabilities
        Also write each label's probability, to a subfolder.
    """
    with importing_libraries():
        from densefield.images.guards import first_few
        from densefield.propagation.propagate_files import propagate_files

    result = propagate_files(
        image,
        scribbles,
        out=out,
        unlabelled=unlabelled,
        voxel_size=voxel_size,
        probabilities=probabilities,
        axes=axes,
        format=format,
        overwrite=overwrite,
    )
    print(f"Wrote {len(result.masks)} mask(s) to {out}. Look them over, and add strokes where they are wrong.")
    if result.without_strokes:
        print(f"These images have no strokes, and got no mask: {first_few(result.without_strokes)}.")
