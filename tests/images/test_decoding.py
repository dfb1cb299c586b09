"""Files as people save them become the picture that a viewer shows."""

from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from paceline.server.errors import BadImage
from paceline.server.images.decoding import FORMATS, decode
from tests.images.stand_ins import picture, saved

PICTURE = picture(96, 64)
GREY = PICTURE.convert("L")


def assert_shows(data, expected, error=0):
    found = decode(data, 10_000)
    assert (found.mode, found.size) == ("RGB", expected.size)
    assert np.abs(np.asarray(found, int) - np.asarray(expected.convert("RGB"), int)).mean() <= error


@pytest.mark.parametrize("format", FORMATS)
def test_formats(format):
    assert_shows(saved(PICTURE, format), PICTURE, error=10)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_a_photo_taken_sideways(format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    assert_shows(saved(PICTURE.rotate(90, expand=True), format, exif=exif), PICTURE, error=10)


def test_damaged_exif():
    assert_shows(saved(PICTURE, exif=b"Exif\0\0nonsense"), PICTURE)


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_black_ink_on_nothing(mode):
    ink = Image.new(mode, GREY.size)
    ink.putalpha(GREY)
    assert_shows(saved(ink), GREY.point(lambda value: 255 - value))


@pytest.mark.parametrize("format", ["PNG", "GIF"])
def test_a_palette_with_a_clear_colour(format):
    indexed = PICTURE.quantize(8)
    expected = np.where(np.asarray(indexed)[..., None] == 3, np.uint8(255), np.asarray(indexed.convert("RGB")))
    assert_shows(saved(indexed, format, transparency=3), Image.fromarray(expected))


@pytest.mark.parametrize(("mode", "format"), [("1", "PNG"), ("L", "JPEG"), ("CMYK", "JPEG"), ("YCbCr", "TIFF")])
def test_other_modes(mode, format):
    assert_shows(saved(PICTURE.convert(mode), format), PICTURE.convert(mode), error=4)


def test_deep_greys():
    values = np.asarray(GREY).copy()
    values[0, :2] = 0, 255
    deep, expected = values.astype(np.uint16) * 257, Image.fromarray(values)
    assert_shows(saved(Image.fromarray(deep)), expected)
    for stored in (deep.astype(">u2"), deep.astype(np.int32), deep.astype(np.float32) / 65535):
        assert_shows(saved(Image.fromarray(stored), "TIFF"), expected)
    assert_shows(saved(Image.fromarray(deep), transparency=0), expected.point(lambda value: value or 255))


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "TIFF", "MPO"])
def test_the_first_of_many_frames(format):
    assert_shows(saved(PICTURE, format, save_all=True, append_images=[picture(96, 64, seed=1)]), PICTURE, error=10)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not a PNG"),
        (b"<svg xmlns='http://www.w3.org/2000/svg'/>", "not a PNG"),
        (saved(PICTURE, "EPS"), "not a PNG"),
        (saved(PICTURE)[:2000], "damaged"),
        (saved(Image.new("1", (101, 100))), "101 x 100 pixels"),
    ],
    ids=["empty", "svg", "eps", "cut short", "too large"],
)
def test_refusals(data, cause):
    with pytest.raises(BadImage, match=cause):
        decode(data, 10_000)


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(st.sampled_from(FORMATS), st.dictionaries(st.integers(0, 199), st.integers(0, 255), min_size=1, max_size=6))
def test_damage_gives_a_picture_or_a_refusal(format, changes):
    data = bytearray(saved(picture(24, 16), format))
    for place, value in changes.items():
        data[place % len(data)] = value
    with suppress(BadImage):
        assert decode(bytes(data), 10_000).mode == "RGB"
