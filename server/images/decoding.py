"""From a file's bytes to the RGB picture that a viewer would show."""

import io
from contextlib import suppress

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from paceline.server.errors import BadImage

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
"""Pillow knows dozens more, some of which it reads by running other programs."""

Image.MAX_IMAGE_PIXELS = None  # the server's own limit is checked before anything is decoded


def decode(data: bytes, max_pixels: int) -> Image.Image:
    """Of an animation or a document, the first frame."""
    try:
        picture = Image.open(io.BytesIO(data), formats=FORMATS)
        if picture.width * picture.height > max_pixels:
            raise BadImage(f"it has {picture.width} x {picture.height} pixels, and at most {max_pixels} are read")
        picture.load()
        with suppress(Exception):  # damaged EXIF data is no reason to refuse sound pixels
            ImageOps.exif_transpose(picture, in_place=True)
        return _on_white(_in_eight_bits(picture))
    except UnidentifiedImageError:
        raise BadImage(f"it is not a {', '.join(FORMATS[:-1])} or {FORMATS[-1]} file") from None
    except BadImage:
        raise
    except Exception as error:  # noqa: BLE001 - each decoder has its own ways to fail
        raise BadImage(f"its file is damaged: {str(error)[:100]}") from None


def _in_eight_bits(picture: Image.Image) -> Image.Image:
    """Pillow would clip deep greys to white. Those of 32 bits have no agreed range, so they fill ours."""
    if not picture.mode.startswith(("I", "F")):
        return picture
    values = np.nan_to_num(np.asarray(picture, np.float32), posinf=0, neginf=0)
    low, high = (0, 65535) if picture.mode.startswith("I;16") else (float(values.min()), float(values.max()))
    grey = Image.fromarray(((values - low) * (255 / (high - low or 1))).round().astype(np.uint8))
    if "transparency" in picture.info:
        grey.putalpha(Image.fromarray(values != picture.info["transparency"]))
    return grey


def _on_white(picture: Image.Image) -> Image.Image:
    """Dropping the alpha would show whatever lies under it: often black, behind black text."""
    if not picture.has_transparency_data:
        return picture if picture.mode == "RGB" else picture.convert("RGB")
    layer, canvas = picture.convert("RGBA"), Image.new("RGB", picture.size, "white")
    canvas.paste(layer, mask=layer)
    return canvas
