"""The text in a picture of a page, or in a TIFF file's several."""

import warnings as python_warnings
from collections.abc import Iterator
from pathlib import Path

from PIL import Image, ImageOps, ImageSequence, UnidentifiedImageError

from service.ingestion.readers import ocr
from service.ingestion.readers.markdown import Converted
from service.ingestion.readers.page_text import pages_named, written
from service.ingestion.readers.records import UnreadableError
from service.ingestion.readers.scan_layout import blocks_of_scan, has_lost_text

MAX_PIXELS = 120_000_000
_FORMATS = ("PNG", "JPEG", "TIFF")
_SUBFILE_TYPE, _THUMBNAIL = 254, 1  # a TIFF tag, and a bit of it
_TOO_LARGE = f"has over {MAX_PIXELS // 10**6} million pixels on a page; scale it down"


def read_picture(file: Path, warnings: list[str]) -> Converted:
    if not ocr.is_installed():
        raise UnreadableError(f"is a picture, and reading those needs {ocr.EXTRA}")
    try:
        with _open(file) as picture:
            pages = [ocr.pieces_in(page) for page in _pages(picture)]
    except UnidentifiedImageError:
        raise UnreadableError("is damaged, or is not a PNG, JPEG or TIFF file") from None
    except Image.DecompressionBombError:
        raise UnreadableError(_TOO_LARGE) from None
    unsure = [number for number, pieces in enumerate(pages, 1) if has_lost_text(pieces)]
    if unsure:
        warnings.append(ocr.UNSURE.format(pages_named(unsure)))
    return Converted.of_pages(written(list(map(blocks_of_scan, pages))))


def is_no_picture(file: Path) -> bool:
    """Whether it only has the name of one, as Git LFS's pointers do."""
    try:
        _open(file).close()
    except UnidentifiedImageError:
        return True
    except Exception:  # reading it will tell what is wrong
        return False
    return False


def _open(file: Path) -> Image.Image:
    with python_warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        return Image.open(file, formats=_FORMATS)


def _pages(picture: Image.Image) -> Iterator[Image.Image]:
    """The further frames of other formats are an animation or a camera's previews."""
    if picture.format != "TIFF":
        yield _as_seen(picture)
        return
    if getattr(picture, "n_frames", 1) > ocr.MAX_PAGES:
        raise UnreadableError(f"has over {ocr.MAX_PAGES:,} pages; split it")
    for frame in ImageSequence.Iterator(picture):
        if not frame.getexif().get(_SUBFILE_TYPE, 0) & _THUMBNAIL:
            yield _as_seen(frame)


def _as_seen(frame: Image.Image) -> Image.Image:
    """Upright, on white, with square pixels, and no larger than is read."""
    if frame.width * frame.height > MAX_PIXELS:
        raise UnreadableError(_TOO_LARGE)
    stretch = _stretch(frame)
    page = ImageOps.exif_transpose(frame)
    if page.mode.startswith(("I", "F")):  # converting would clip all but the darkest greys to white
        page = page.convert("F")
        brightest = max(1.0, float(page.getextrema()[1]))  # type: ignore[arg-type]
        page = page.point(lambda value: value * (255 / brightest))
    if page.has_transparency_data:
        layer = page.convert("RGBA")
        page = Image.new("RGB", page.size, "white")
        page.paste(layer, mask=layer)
    if page.mode not in ("L", "RGB"):
        page = page.convert("L" if page.mode in ("1", "F") else "RGB")
    width, height = page.width, page.height * stretch
    scale = min(1, ocr.scale_for(width, height))
    return page.resize((max(1, round(width * scale)), max(1, round(height * scale))), Image.Resampling.LANCZOS)


def _stretch(frame: Image.Image) -> float:
    """A fax has half as many dots to the inch down the page as across it."""
    across, down = map(float, frame.info.get("dpi", (1, 1)))
    return across / down if down and 1.5 < across / down < 2.5 else 1
