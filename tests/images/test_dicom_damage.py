import re

import imagecodecs
import numpy as np
import pytest
from dicom_files import (
    COLOURS,
    ENCODINGS,
    LARGE_SLICE,
    SPACING,
    VOLUME,
    compressed,
    picture,
    save,
    write_as,
    write_series,
)
from pydicom import uid

from densefield.images import guards
from densefield.images.files import read_image


@pytest.mark.parametrize("names", [None, ["IM1", "IM2", "IM3"]])
def test_last_slice_cut_anywhere_is_named(tmp_path, names):
    last = write_series(tmp_path, VOLUME[:3], SPACING, names=names)[-1]
    whole = last.read_bytes()
    for length in range(0, len(whole), 3):
        last.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=re.escape(f"{last} is truncated or damaged")):
            read_image(tmp_path)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_damage_gives_a_message_or_an_image_and_never_noise(tmp_path, capfd, encoding):
    path = write_as(tmp_path / "a.dcm", LARGE_SLICE, encoding)
    whole, random = path.read_bytes(), np.random.default_rng(0)
    messages = []
    for _ in range(40):
        path.write_bytes(whole[: random.integers(len(whole) - 10)])
        with pytest.raises(ValueError, match=r"a\.dcm is truncated or damaged"):
            read_image(path)
        spoiled = np.frombuffer(whole, np.uint8).copy()
        spoiled[random.integers(128, len(whole), 3)] = random.integers(0, 256, 3)
        path.write_bytes(spoiled.tobytes())
        try:
            read_image(path)
        except ValueError as error:
            messages.append(str(error))
    assert all("a.dcm" in message and "Quillfeather" not in message for message in messages)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("rows", "length", "message"), [(6, -20, "break off"), (4, None, r"compressed ones have \(6, 8, 1\)")]
)
def test_compressed_pixels_must_be_whole_and_of_the_stated_size(tmp_path, rows, length, message):
    stream = imagecodecs.jpeg8_encode(COLOURS[..., 0].copy())[:length]
    path = save(compressed(picture(COLOURS[:rows, :, 0]), uid.JPEGBaseline8Bit, stream), tmp_path / "a.dcm")
    with pytest.raises(ValueError, match=message):
        read_image(path)


def test_more_pixels_than_stated_are_refused(tmp_path):
    dataset = picture(VOLUME[0])
    dataset.Columns = 4
    with pytest.raises(ValueError, match="96 bytes of pixels, but its tags call for 48"):
        read_image(save(dataset, tmp_path / "a.dcm"))


def test_length_beyond_the_end_of_the_file_is_not_allocated(allocating_under, tmp_path):
    path = save(picture(VOLUME[0]), tmp_path / "a.dcm")
    whole, pixels = path.read_bytes(), VOLUME[0].tobytes()
    path.write_bytes(whole[: -len(pixels) - 4] + (2**30).to_bytes(4, "little") + pixels[:-2])
    with allocating_under(2**24), pytest.raises(ValueError, match="truncated or damaged"):
        read_image(path)


def test_size_is_checked_before_decoding(tmp_path, monkeypatch):
    dataset = picture(VOLUME[0])
    dataset.Rows = dataset.Columns = 65535
    with pytest.raises(ValueError, match="over the limit"):
        read_image(save(dataset, tmp_path / "a.dcm"))
    write_series(tmp_path / "series", VOLUME, SPACING)
    monkeypatch.setattr(guards, "memory_limit", lambda: VOLUME.nbytes)
    with pytest.raises(ValueError, match=r"series claims 240 voxels.* memory"):
        read_image(tmp_path / "series")
