"""Reads image files, in whatever form they are given, and decodes them as a person would see them."""

import base64
import io
import os
import reprlib
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tandem.errors import InputError
from tandem.system.redaction import redact_urls
from tandem.types import ImageFile

MAX_PIXELS = 8192 * 8192
MAX_BYTES = 2**27
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # for some others, Pillow would run programs

_sound: set[str] = set()  # the digests of the files that have been decoded


def read_image(value: Any, folder: Path | None = None) -> ImageFile:
    """Read an image that is given as a path, bytes, a data URL, a PIL image, or `datasets`' bytes and path.

    Text counts as a path only if there is a `folder` to look in, so a request over HTTP can read no file. Each new
    image is decoded once, so that a damaged one is refused now.
    """
    file = _file_of(value, folder)
    if file.digest not in _sound:
        decode_image(file)
        _sound.add(file.digest)
    return file


def _file_of(value: Any, folder: Path | None) -> ImageFile:
    if isinstance(value, Mapping):
        value = value.get("bytes") or value.get("path") or value.get("url") or value.get("image") or value
    if isinstance(value, ImageFile):
        return value
    if is_pil_image(value):
        with _decoding():
            return ImageFile.of(_encoded(_upright_rgb(_within_limit(value)), "PNG", compress_level=1))
    if isinstance(value, bytes | bytearray):
        return ImageFile.of(bytes(value))
    if isinstance(value, str) and value.startswith("data:"):
        with _decoding():
            return ImageFile.of(base64.b64decode(value.partition(",")[2]))
    if isinstance(value, os.PathLike) or (isinstance(value, str) and folder and "://" not in value):
        return ImageFile.of(_read_file((folder or Path()) / Path(value).expanduser()))
    forms = "a path, bytes, a PIL image or a data URL" if folder else "a PIL image, bytes or a data URL"
    shown = reprlib.repr(redact_urls(value) if isinstance(value, str) else value)
    raise InputError(f"{shown} is not an image. Give {forms}; nothing is fetched from a URL.")


def is_pil_image(value: Any) -> bool:
    """Whether the value is one of Pillow's images. It does not import Pillow."""
    return any(kind.__module__ == "PIL.Image" and kind.__name__ == "Image" for kind in type(value).__mro__)


def holds_image(value: Any) -> bool:
    """Whether the value is an image itself, and not merely text that could name one."""
    if isinstance(value, Mapping):
        return holds_image(value.get("bytes") or value.get("url"))
    is_data_url = isinstance(value, str) and value.startswith("data:image/")
    return is_data_url or isinstance(value, bytes | os.PathLike | ImageFile) or is_pil_image(value)


def decode_image(file: ImageFile) -> Any:
    """Decode a file into a PIL image in RGB, turned as its EXIF data says, and on white where it is transparent."""
    with _decoding():
        return _upright_rgb(_opened(file))


def image_size(file: ImageFile) -> tuple[int, int]:
    """Return the width and the height that `decode_image` gives."""
    with _decoding():
        image = _opened(file)
        is_on_its_side = image.getexif().get(_pillow().ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return image.size[::-1] if is_on_its_side and image.format != "TIFF" else image.size  # Pillow turns a TIFF


def image_type(file: ImageFile) -> str:
    """Return the file's format, as in "png"."""
    with _decoding():
        return _opened(file).format.lower().replace("mpo", "jpeg")  # a JPEG with a second picture in it


def data_url(file: ImageFile) -> str:
    """Write a file as a URL that holds its bytes."""
    return f"data:image/{image_type(file)};base64,{base64.b64encode(file.data).decode()}"


def thumbnail(file: ImageFile, side: int) -> ImageFile:
    """Make a JPEG that fits a square of so many pixels."""
    image = decode_image(file)
    image.thumbnail((side, side))
    return ImageFile.of(_encoded(image, "JPEG"))


def _read_file(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise InputError(f"there is no image file {str(path)!r:.300}. Correct the path.")
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"the image {path} is larger than {MAX_BYTES >> 20} MiB. Make it smaller.")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"the image {str(path)!r:.300} cannot be read: {error.strerror}.") from None


def _opened(file: ImageFile) -> Any:
    """Read the file's header, and no pixels yet."""
    pillow = _pillow()
    with warnings.catch_warnings(action="ignore", category=pillow.Image.DecompressionBombWarning):
        try:
            return _within_limit(pillow.Image.open(io.BytesIO(file.data), formats=FORMATS))
        except pillow.UnidentifiedImageError:
            raise InputError(f"the image is in none of the formats {', '.join(FORMATS)}. Save it in one.") from None
        except pillow.Image.DecompressionBombError:
            raise InputError(f"the image has far more than {MAX_PIXELS:,} pixels. Make it smaller.") from None


def _within_limit(image: Any) -> Any:
    if not 0 < image.width * image.height <= MAX_PIXELS:
        size = f"{image.width} x {image.height}"
        raise InputError(f"the image has {size} pixels, and may have from 1 to {MAX_PIXELS:,}. Resize it.")
    return image


def _upright_rgb(image: Any) -> Any:
    pillow = _pillow()
    image = pillow.ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16") or (image.mode == "I" and image.getextrema()[1] > 255):
        # It has 16 bits of grey, which `convert` would clip to white.
        image = image.convert("I").point(lambda level: level / 257)
    if image.has_transparency_data:
        image = pillow.Image.alpha_composite(pillow.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info = {}
    return image


def _encoded(image: Any, kind: str, **options: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def _pillow() -> Any:
    try:
        import PIL.ImageOps
    except ImportError:
        raise InputError("images need the package Pillow. Install it: pip install pillow.") from None
    return PIL


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # a damaged file can fail anywhere in a decoder
        raise InputError(f"the image is damaged ({error}). Save it again.") from None
