"""Image files as people save them."""

import base64
import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.support.vision import encoded, picture
from workers.model.vision.pictures import BadImage, decode

UPRIGHT = picture(0, (48, 32))
GREY = UPRIGHT.convert("L")


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6  # the camera was on its side
    return encoded(UPRIGHT.rotate(90, expand=True), "JPEG", exif=exif, quality=98, subsampling=0)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (encoded(UPRIGHT), UPRIGHT),
        (turned(), UPRIGHT),
        (encoded(UPRIGHT.convert("CMYK"), "JPEG", quality=98), UPRIGHT),
        (encoded(UPRIGHT, "WEBP", lossless=True), UPRIGHT),
        (encoded(GREY, "GIF", save_all=True, append_images=[GREY.rotate(180)]), GREY),
        (encoded(GREY), GREY),
        (encoded(Image.fromarray(np.asarray(GREY, np.uint16) * 257)), GREY),
        (base64.encodebytes(base64.b64decode(encoded(UPRIGHT))).decode(), UPRIGHT),
        (base64.urlsafe_b64encode(base64.b64decode(encoded(UPRIGHT))).decode().rstrip("="), UPRIGHT),
    ],
    ids=["PNG", "turned JPEG", "CMYK", "WebP", "animated GIF", "grey", "16-bit grey", "wrapped", "URL-safe"],
)
def test_it_comes_out_as_a_person_sees_it(data, expected):
    actual = decode(data)
    assert (actual.mode, actual.size) == ("RGB", expected.size)
    assert np.abs(np.asarray(actual, int) - np.asarray(expected.convert("RGB"))).mean() < 2


@pytest.mark.parametrize(("mode", "kind"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "GIF"), ("RGBA", "WEBP")])
def test_black_ink_on_transparency_stays_visible(mode, kind):
    ink = Image.new("RGBA", (2, 1))
    ink.putpixel((1, 0), (0, 0, 0, 255))
    assert np.asarray(decode(encoded(ink.convert(mode), kind, lossless=True))).tolist() == [[[255] * 3, [0] * 3]]


@pytest.mark.parametrize("orientation", range(10))
def test_it_is_turned_although_another_tag_has_the_wrong_type(orientation):
    exif = Image.Exif()
    exif.update({0x0112: orientation, 0x011A: 72.0})
    sound = base64.b64decode(encoded(UPRIGHT, "JPEG", exif=exif))
    odd = sound.replace(b"\x01\x1a\x00\x05", b"\x01\x1a\x00\x02")  # its resolution is text
    assert odd != sound
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(sound)))
    assert np.array_equal(decode(base64.b64encode(odd).decode()), expected)


def claiming(width, height):
    """A PNG whose header has another size."""
    file = bytearray(base64.b64decode(encoded(UPRIGHT)))
    file[16:24] = struct.pack(">II", width, height)
    file[29:33] = struct.pack(">I", zlib.crc32(file[12:29]))
    return base64.b64encode(file).decode()


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (encoded(UPRIGHT)[:400], "cut short"),
        ("", "no image"),
        ("é", "broken"),
        (encoded(UPRIGHT, "BMP"), "no image.*PNG, JPEG, WebP or GIF"),
        *((claiming(side, side), "over 50 million pixels") for side in (7100, 11_000, 100_000)),
    ],
    ids=range(7),
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")  # as in a worker
def test_a_bad_file_is_named(data, words):
    with pytest.raises(BadImage, match=words):
        decode(data)
