"""An image file, as a person sees it."""

import base64
import io
import struct
import warnings

from PIL import ExifTags, Image, UnidentifiedImageError

from workers.common.encoding import EncodeError

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
MAX_PIXELS = 50_000_000  # a phone's largest photos; it takes 200 MB to decode
KINDS = "Send a PNG, JPEG, WebP or GIF file."
TURNS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # our own limit is lower


class BadImage(EncodeError):
    """An image that can't be used. The message, which is for the client, says why."""

    def __init__(self, message: str) -> None:
        super().__init__(message, "messages")


def decode(data: str) -> Image.Image:
    """From base64, in either alphabet: upright, in RGB, on white, and of an animation its first frame."""
    try:
        with Image.open(io.BytesIO(base64.b64decode(data + "==", b"-_")), formats=FORMATS) as file:
            if file.width * file.height > MAX_PIXELS:  # only the header has been read
                raise Image.DecompressionBombError
            # `exif_transpose` also writes the other tags back, and fails on any that a camera gave the wrong type.
            turn = TURNS.get(file.getexif().get(ExifTags.Base.Orientation, 1))
            picture = file.copy() if turn is None else file.transpose(turn)
    except Image.DecompressionBombError:
        raise BadImage(f"It has over {MAX_PIXELS // 10**6} million pixels. Make it smaller.") from None
    except UnidentifiedImageError:
        raise BadImage(f"It is no image that Baton knows. {KINDS}") from None
    except (OSError, SyntaxError, ValueError, struct.error) as error:
        raise BadImage(f"It is broken or cut short ({error}). {KINDS}") from None
    if picture.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip to white
        picture = picture.point(lambda value: value / 257)
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA")).convert("RGB")
