"""Still pictures, told apart by their bytes and not by their names."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from shardflow.codecs import jpeg, png
from shardflow.codecs.jpeg_header import plain_header
from shardflow.errors import BadDataError
from shardflow.sample import Box, Size

EXTENSIONS = frozenset(
    ["jpg", "jpeg", "jfif", "png", "webp", "bmp", "gif", "tif", "tiff", "avif", "ppm", "pgm", "pbm"]
)
MAX_PIXELS = 178_956_970  # where Pillow stops too

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM")
_WIDE_MODES = ("I", "I;16", "I;16B", "I;16L")
_TOO_LARGE = f"the picture is larger than the limit of {MAX_PIXELS:,} pixels"


def probe(data: bytes) -> Size:
    """The upright size. Checks that the file is whole: without decoding, for JPEG, PNG and WebP."""
    return describe(data)[0]


def describe(data: bytes) -> tuple[Size, int]:
    """The upright size, and the EXIF orientation by which the stored pixels become upright."""
    if header := plain_header(data):
        if header.height * header.width > MAX_PIXELS:
            raise BadDataError(_TOO_LARGE)
        _check_jpeg_ends(data, header.scan_offset)
        return (header.height, header.width), 1
    with _opened(data) as image:
        if image.format == "PNG" and png.is_upright_still(data):
            image.verify()  # asking a PNG for its EXIF would decode it
            return (image.height, image.width), 1
        if image.format in ("JPEG", "MPO") and image.fp:
            _check_jpeg_ends(data, image.fp.tell())  # Pillow has stopped where the scan starts
        elif image.format != "WEBP":  # on opening, libwebp has compared the RIFF length with the file's
            image.load()
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        return image.size if orientation in (5, 6, 7, 8) else (image.height, image.width), orientation


def _check_jpeg_ends(data: bytes, scan_offset: int) -> None:
    if data.rfind(b"\xff\xd9") < scan_offset:
        raise BadDataError("the JPEG is cut short")


def decode_rgb(
    data: bytes | memoryview, *, reduction: int = 1, box: Box | None = None, for_pil: bool = False
) -> tuple[np.ndarray, jpeg.Part]:
    """Upright uint8 [H, W, 3 or 4], a fourth channel being unused, and where that lies in the picture.

    Where the format makes it cheap, it is `reduction` times smaller, holds little more than `box` and,
    `for_pil`, can become an image without a copy.
    """
    header = plain_header(data)
    if header and (decoded := jpeg.decode(data, header, reduction, box, for_pil)):
        return decoded
    if (pixels := png.decode(data, MAX_PIXELS)) is not None:
        pixels = pixels if pixels.dtype == np.uint8 else (pixels >> 8).astype(np.uint8)
        return pixels if pixels.shape[2] > 1 else np.dstack([pixels] * 3), jpeg.WHOLE
    image: Image.Image
    with _opened(data) as image:
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode in _WIDE_MODES:
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.mode == "P":
            image = image.convert("RGBA")  # Pillow warns on going from a transparent palette to RGB
        return np.array(image if image.mode in ("RGB", "RGBA") else image.convert("RGB")), jpeg.WHOLE


def decode_values(data: bytes | memoryview, *, rgb: bool = False) -> np.ndarray:
    """The stored numbers, upright, as [H, W] or [H, W, 3]. A palette gives its indices, unless `rgb`."""
    if (values := png.decode(data, MAX_PIXELS)) is not None:
        return values[..., 0] if values.shape[2] == 1 else values[..., :3]
    image: Image.Image
    with _opened(data) as image:
        if image.format == "PNG" and data[24] == 16 and image.mode not in _WIDE_MODES:
            raise BadDataError("a 16-bit PNG with several channels cannot be read exactly; store it as npy")
        ImageOps.exif_transpose(image, in_place=True)
        if rgb and image.mode == "P":
            image = image.convert("RGBA")
        narrower = {"1": "L", "LA": "L", "RGBA": "RGB", "CMYK": "RGB"}.get(image.mode)
        return np.array(image.convert(narrower) if narrower else image)


@contextmanager
def _opened(data: bytes | memoryview) -> Iterator[ImageFile.ImageFile]:
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            yield image
    except Image.DecompressionBombError:
        raise BadDataError(_TOO_LARGE) from None
    except Image.UnidentifiedImageError:
        raise BadDataError(f"it is not a picture in any of these formats: {', '.join(_FORMATS)}") from None
    except (OSError, SyntaxError, ValueError, EOFError, IndexError, struct.error) as error:
        raise BadDataError(f"the picture is damaged ({error})") from None
