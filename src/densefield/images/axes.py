"""To be written."""


def checked_axes(axes: str | None) -> str | None:
    return axes
