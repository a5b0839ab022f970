"""Scans, with the OCR library and without it."""

import io
import json
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import matplotlib
import pytest
from PIL import Image, ImageDraw, ImageFont
from pypdf import PdfWriter

from blender.settings import ModelSettings
from service.ingestion.batch import stamps
from service.ingestion.batch.local import LocalTarget
from service.ingestion.batch.settings import SyncSettings
from service.ingestion.batch.sync import Sync
from service.ingestion.readers import ocr, pictures
from service.ingestion.readers.reading import Fields, Skipped, read_corpus
from service.ingestion.readers.scan_layout import blocks_of_scan
from service.ingestion.uploads import MEMORY_BYTES
from storage.catalog.catalog import Catalog
from storage.keys import Scope
from tests.service.test_corpus import scan, write
from tests.support.pdfs import at, save_pdf

FONT = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSerif.ttf")
SENTENCE = "The ferry to München costs €4.50."
TIMETABLE = f"# Timetable\n\n{SENTENCE}\n\n| Route | Price |\n| North | 9 |\n| South | 6 |"


@pytest.fixture
def real_ocr():
    if not ocr.is_installed():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("It needs the ocr extra.")


def page_of(*texts, size=(560, 340)):
    page = Image.new("RGB", size, "white")
    for x, y, text, height in texts:
        ImageDraw.Draw(page).text((x, y), text, "black", ImageFont.truetype(FONT, height))
    return page


def line(text):
    return page_of((20, 30, text, 22), size=(520, 96))


def timetable():
    rows = [("Route", "Price"), ("North", "9"), ("South", "6")]
    cells = [(40 + 200 * x, 180 + 34 * y, cell, 22) for y, row in enumerate(rows) for x, cell in enumerate(row)]
    return page_of((40, 30, "Timetable", 44), (40, 110, SENTENCE, 22), *cells)


def test_without_the_extra_a_scan_names_it_and_a_folders_pictures_are_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr(ocr, "is_installed", lambda: False)
    line(SENTENCE).save(tmp_path / "a.png")
    assert list(read_corpus([tmp_path], Fields())) == [Skipped(tmp_path / "a.png")]
    line(SENTENCE).save(tmp_path / "b.pdf")
    _, problems = scan(tmp_path / "a.png", tmp_path / "b.pdf", save_pdf(tmp_path / "c.pdf", [at(9, 99, "One"), ""]))
    assert [(".[ocr]" in one.message, one.is_warning) for one in problems] == [(True, False)] * 2 + [(True, True)]


def test_columns_of_running_text_are_read_one_after_the_other():
    def piece(x, y, text, width=300):
        return ocr.Piece(text, [(x, y), (x + width, y), (x + width, y + 24), (x, y + 24)], 1)

    left, right = ([f"line {n} of the {side} column" for n in range(4)] for side in ("left", "right"))
    pieces = [piece(0, 0, "Above both of them", 640), piece(0, 300, "Below both of them", 640)]
    pieces += [piece(0, 60 + 28 * n, text) for n, text in enumerate(left)]
    pieces += [piece(340, 74 + 28 * n, text) for n, text in enumerate(right)]
    texts = [block.text for block in blocks_of_scan(pieces)]
    assert texts == ["Above both of them", "\n".join(left), "\n".join(right), "Below both of them"]


@pytest.mark.slow
@pytest.mark.parametrize("degrees", [0, 3, 90, 180, 270])
def test_a_page_keeps_its_heading_and_its_table_however_it_lies(real_ocr, tmp_path, degrees):
    timetable().rotate(degrees, Image.Resampling.BICUBIC, expand=True, fillcolor="white").save(tmp_path / "a.png")
    (document,), problems = scan(tmp_path / "a.png")
    assert (document.text, problems) == (TIMETABLE, [])


@pytest.mark.slow
def test_a_picture_is_read_however_it_was_saved(real_ocr, tmp_path):
    page, exif = line(SENTENCE), Image.Exif()
    exif[0x0112] = 5  # mirrored too, so that turning the page would not mend it
    for name in ("exif.JPG", "exif.tif"):
        page.transpose(Image.Transpose.TRANSPOSE).save(tmp_path / name, exif=exif)
    ink = Image.new("RGBA", page.size, "black")
    ink.putalpha(page.convert("L").point(lambda grey: 255 - grey))
    ink.save(tmp_path / "transparent.png")
    page.convert("I").point(lambda grey: grey * 200 + 9000).convert("I;16").save(tmp_path / "deep.png")
    page.convert("CMYK").save(tmp_path / "print.jpeg")
    fax = page.resize((1560, 144)).convert("1", dither=Image.Dither.NONE)
    fax.save(tmp_path / "fax.tiff", compression="group4", dpi=(204, 98))
    documents, problems = scan(tmp_path)
    assert ({one.id: one.text for one in documents}, problems) == (dict.fromkeys(os.listdir(tmp_path), SENTENCE), [])


@pytest.mark.slow
def test_pages_keep_their_numbers(real_ocr, tmp_path):
    line("First sheet.").save(tmp_path / "a.tif", save_all=True, append_images=[line(""), line("Third sheet.")])
    line("Third sheet.").save(scanned := io.BytesIO(), "pdf", resolution=200)
    writer = PdfWriter(save_pdf(tmp_path / "b.pdf", [at(72, 700, "First sheet."), ""]))
    writer.append(scanned)
    writer.write(tmp_path / "b.pdf")
    documents, (blank,) = scan(tmp_path)
    assert [(one.text, one.page_starts) for one in documents] == [("First sheet.\n\nThird sheet.", (0, 14, 14))] * 2
    assert "page 2;" in blank.message


@pytest.mark.slow
def test_a_script_that_it_lacks_is_reported(real_ocr, tmp_path):
    page_of((40, 40, SENTENCE, 22), (40, 80, "Паром отходит в полдень каждый день", 22)).save(tmp_path / "a.png")
    (document,), (warning,) = scan(tmp_path / "a.png")
    assert (document.text, warning.message) == (SENTENCE, ocr.UNSURE.format("page 1"))


@pytest.mark.slow
def test_what_is_over_a_limit_is_refused(real_ocr, tmp_path, monkeypatch):
    monkeypatch.setattr(pictures, "MAX_PIXELS", 100_000)
    monkeypatch.setattr(ocr, "MAX_PAGES", 1)
    timetable().save(tmp_path / "a.png")
    for name in ("b.tif", "c.pdf"):
        line("One").save(tmp_path / name, save_all=True, append_images=[line("Two")])
    _, problems = scan(*sorted(tmp_path.iterdir()))
    assert [one.message.rpartition("; ")[2] for one in problems] == ["scale it down", "split it", "split it"]


@pytest.mark.slow
def test_photos_and_logos_fail_no_sync_and_no_picture_is_read_twice(real_ocr, llama, tmp_path, monkeypatch):
    monkeypatch.setattr(stamps, "_CLOCK_TICK", -1)
    folder = write(tmp_path / "scans" / "pointer.png", "version 1").parent
    for name, text in {"a.png": SENTENCE, "b.png": "The second sheet.", "logo.png": "ACME"}.items():
        line(text).save(folder / name)
    Image.effect_mandelbrot((200, 200), (-2, -1.5, 1, 1.5), 30).save(folder / "photo.jpg")
    Image.new("RGB", (1, 1)).save(folder / "spacer.png")
    (folder / "cut.png").write_bytes((folder / "a.png").read_bytes()[:200])
    with closing(Catalog(tmp_path / "store")) as catalog:
        target = LocalTarget(catalog, ModelSettings(llama), Scope(), "default")

        def sync():
            run = Sync(target, SyncSettings([folder], prune=True, kv=False, marks_file=tmp_path / "marks"), print)
            done = run.run(run.files_to_read())
            assert (done.errors, done.skipped_files, len(done.warnings)) == ([], 4, 1)
            return done.documents, done.pruned_ids

        assert sync() == (2, [])
        (folder / "b.png").unlink()
        monkeypatch.setattr(ocr, "pieces_in", lambda _: pytest.fail("It was read again."))
        assert sync() == (1, ["b.png"])


@pytest.mark.slow
def test_a_whole_page_is_read_within_an_uploads_memory_and_leaves_no_file(real_ocr, tmp_path):
    """ONNX Runtime's telemetry would keep an id for the machine in the home folder."""
    texts = [(300, 300 + 500 * n, f"Line {n} of the harbour's rules.", 40) for n in range(6)]
    page_of(*texts, size=(2480, 3508)).save(tmp_path / "0", "pdf", resolution=300)
    task = {"folder": str(tmp_path), "names": ["a.pdf"], "fields": {}, "result": str(tmp_path / "result")}
    task |= {"documents": 1, "bytes": 10_000, "memory": MEMORY_BYTES, "seconds": 120}
    given = {"HOME": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "service.ingestion.readers.confined"]
    subprocess.run(command, input=json.dumps(task), text=True, env=given, check=True)
    kind, document = json.loads((tmp_path / "result").read_text())
    assert (kind, sorted(os.listdir(tmp_path))) == ("document", ["0", "result"]), document
    assert document["text"] == "\n\n".join(text for _, _, text, _ in texts)
