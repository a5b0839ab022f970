"""Finds the text in a picture of a page with RapidOCR, which the `ocr` extra installs."""

import math
import os
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from PIL.Image import Image

PICTURES = (".png", ".jpg", ".jpeg", ".tif", ".tiff")
EXTRA = 'the ocr extra. In a checkout: pip install ".[ocr]"'
MAX_PAGES = 2000
UNSURE = "has text on {} that OCR could not make out, and that is left out"

_PIXELS = 4_000_000  # A4 at 200 dpi has 3.9 million
_LONGEST_SIDE = 8000
_SHORTEST_SIDE = 30
_MOST_PIECES = 10_000
_SURE = 0.75  # a piece's confidence
_UPRIGHT = 0.9  # a page's legibility
_MODELS = {
    "Det": "PP-OCRv6_det_small.onnx",
    "Cls": "ch_ppocr_mobile_v2.0_cls_mobile.onnx",
    "Rec": "PP-OCRv6_rec_small.onnx",
}

Point = tuple[float, float]


class Piece(NamedTuple):
    """A line, or a part of one that stands apart."""

    text: str
    corners: list[Point]
    """In pixels, clockwise from the top left."""
    confidence: float

    @property
    def width(self) -> float:
        return math.dist(self.corners[0], self.corners[1])

    @property
    def height(self) -> float:
        return math.dist(self.corners[0], self.corners[3])

    @property
    def is_sure(self) -> bool:
        return self.confidence >= _SURE and bool(self.text.strip())


@cache
def is_installed() -> bool:
    return all(map(find_spec, ("rapidocr", "onnxruntime")))


def is_picture(name: str) -> bool:
    return name.lower().endswith(PICTURES)


def scale_for(width: float, height: float) -> float:
    """What brings a page to the largest size that is read."""
    return min(math.sqrt(_PIXELS / (width * height)), _LONGEST_SIDE / max(width, height))


def pieces_in(page: "Image") -> list[Piece]:
    """A page that lies on its side or upside down is turned as a whole. Piece by piece, a lone 6 would become a 9."""
    if min(page.size) < _SHORTEST_SIDE:
        return []
    best = _recognise(page)
    is_on_its_side = sum(piece.height for piece in best) > sum(piece.width for piece in best)
    for degrees in (90, 270) if is_on_its_side else (180,):
        if not best or _legibility(best) >= _UPRIGHT:
            break
        best = max(best, _recognise(page.rotate(degrees, expand=True)), key=_legibility)
    return best


def _legibility(pieces: list[Piece]) -> float:
    """From 0 to 1. Long lines count most, and those that run up or down the page count as unread."""
    read = sum(piece.width * piece.confidence for piece in pieces if piece.width >= piece.height)
    return read / max(1, sum(max(piece.width, piece.height) for piece in pieces))


def _recognise(page: "Image") -> list[Piece]:
    """By the two steps, since the library's one call drops without a trace the lines in a script that it lacks."""
    import numpy as np
    from rapidocr.utils.process_img import get_rotate_crop_image

    engine = _engine()
    pixels = np.ascontiguousarray(np.asarray(page.convert("RGB"))[:, :, ::-1])
    boxes = engine(pixels, use_det=True, use_rec=False)
    if not len(boxes):
        return []
    read = engine.recognize_txt([get_rotate_crop_image(pixels, box.astype(np.float32)) for box in boxes.boxes])
    found = zip(read.txts, boxes.boxes.tolist(), read.scores, strict=True)
    return [Piece(text.strip(), corners, float(confidence)) for text, corners, confidence in found]


@cache
def _engine() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # or ONNX Runtime reports to its makers. It looks when it is imported.
    import cv2
    import rapidocr

    cv2.setNumThreads(1)  # each thread reserves memory, which an upload's reader has little of
    threads = os.environ.get("OMP_NUM_THREADS", "")
    # Given its models' paths, it downloads nothing, even if one is missing.
    models = Path(rapidocr.__file__).with_name("models")
    settings = {f"{step}.model_path": str(models / name) for step, name in _MODELS.items()}
    settings_of_pages = {
        "Global.log_level": "critical",
        "Global.use_cls": False,
        "Global.use_preprocess_img": False,
        "Global.use_vertical_padding": False,
        "Det.limit_type": "max",
        "Det.limit_side_len": _LONGEST_SIDE,
        "Det.max_candidates": _MOST_PIECES,
        "Rec.rec_batch_num": 1,
        "EngineConfig.onnxruntime.intra_op_num_threads": int(threads) if threads.isdecimal() else -1,
    }
    return rapidocr.RapidOCR(params=settings | settings_of_pages)
