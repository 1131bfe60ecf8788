"""Find the one series in a folder, and check that its files can make one image."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from densefield.images.formats.dicom.finding import candidates, dicom_files, is_dicom
from densefield.images.formats.dicom.headers import Header, NotAScan, read_header

_MOST_SERIES_NAMED = 30


def holds_series(folder: Path) -> bool:
    """Whether two of the folder's files are positioned slices of one series, and so no cases of their own."""
    seen: set[str] = set()
    with suppress(OSError):
        for path in candidates(folder):
            if series := _positioned_series(path):
                if series in seen:
                    return True
                seen.add(series)
    return False


def find_series(path: Path) -> list[Header]:
    """The headers of a file, or of a folder's images. Reports, structure sets and the like are passed over."""
    contents = [read_header(file) for file in dicom_files(path)]
    series = defaultdict(list)
    for header in contents:
        if isinstance(header, Header):
            series[header.series_uid].append(header)
    if not series:
        raise _no_scan(path, [other for other in contents if isinstance(other, NotAScan)])
    if len(series) > 1:
        raise _several_series(path, list(series.values()))
    (headers,) = series.values()
    return headers


def check_slices(headers: list[Header], path: Path) -> None:
    first = headers[0]
    for header in headers:
        if header.is_mosaic:
            raise ValueError(
                f"{header.path} is a Siemens mosaic, which tiles a volume's slices in one picture, but one slice a "
                "picture was expected. Convert the series to NIfTI, for example with dcm2niix."
            )
        if header.frame_count > 1 and not (header.frames and all(frame.position for frame in header.frames)):
            raise ValueError(
                f"{header.path} holds {header.frame_count} frames with no position each, as a cine loop does, but a "
                "single picture or the slices of a volume were expected. Export the frames to segment as TIFF or NIfTI."
            )
        if (header.shape, header.photometric) != (first.shape, first.photometric):
            raise ValueError(
                f"{path} mixes pictures of different kinds: {_describe(first)}, but {_describe(header)}. "
                "The slices of a volume must be alike: move localizers and screenshots out of the folder."
            )


def _positioned_series(path: Path) -> str | None:
    with suppress(OSError, ValueError):  # reading the series will name a damaged file
        header = read_header(path) if is_dicom(path) else None
        # Some radiographs state a position, with an orientation of zeros.
        if isinstance(header, Header) and any(one.position and any(one.orientation or ()) for one in header.frames):
            return header.series_uid
    return None


def _describe(header: Header) -> str:
    return f"{header.path.name} is {header.shape[1]}×{header.shape[0]} {header.photometric}"


def _no_scan(path: Path, others: list[NotAScan]) -> ValueError:
    kinds = ", ".join(sorted({other.kind for other in others})) or "none"
    found = f"holds no DICOM image (objects found: {kinds})" if path.is_dir() else f"is a DICOM {kinds} object"
    return ValueError(
        f"{path} {found}, but a scan was expected. Give the folder of the scan's slices. "
        "Convert segmentations, structure sets and doses to NIfTI or NRRD first, for example with 3D Slicer."
    )


def _several_series(folder: Path, series: list[list[Header]]) -> ValueError:
    # Numbers and descriptions repeat between studies, so a file's name goes with each.
    named = [
        f"{first.series_name} ({f'{len(rest) + 1} files, such as' if rest else '1 file,'} {first.path.name})"
        for first, *rest in series[:_MOST_SERIES_NAMED]
    ]
    if len(series) > len(named):
        named.append(f"and {len(series) - len(named)} more")
    return ValueError(
        f"{folder} holds {len(series)} DICOM series, but one was expected: {'; '.join(named)}. "
        "Put each series in a folder of its own."
    )
