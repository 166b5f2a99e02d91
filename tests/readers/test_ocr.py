"""Scans and pictures. The real model reads a few small pages, at under a second each."""

import io
import os
import shutil
import socket
import sqlite3

import numpy as np
import pypdfium2
import pytest
from PIL import Image
from sample_documents import line, lines, pdf

from hybrid_retriever import HybridRetriever, limits
from hybrid_retriever.errors import InputError
from hybrid_retriever.readers import formats
from hybrid_retriever.readers.converters import ocr
from hybrid_retriever.readers.files import Scan
from hybrid_retriever.sync import forget, sync

NOTE = "The ferry leaves the north pier at seven."
SHADES = ["black", "coal", "slate", "ash", "silver"]


def printed(page, turn=0):
    image = pypdfium2.PdfDocument(pdf(page))[0].render(2).to_pil().crop((60, 120, 760, 400))
    return image.convert("L").rotate(turn, Image.Resampling.BICUBIC, expand=True, fillcolor=255)


def encoded(format, first, *rest, **options):
    stream = io.BytesIO()
    first.save(stream, format, **({"save_all": True, "append_images": rest} if rest else options))
    return stream.getvalue()


def mixed(text, *pictures):
    """A page of text, then scans."""
    document, stream = pypdfium2.PdfDocument(pdf(lines(text))), io.BytesIO()
    document.import_pages(pypdfium2.PdfDocument(encoded("PDF", *pictures)))
    document.save(stream)
    return stream.getvalue()


@pytest.mark.parametrize("turn", [0, 90, 180])
def test_a_picture_is_read_whichever_way_up(saved, turn, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it used the network"))
    [document] = saved("a.png", encoded("PNG", printed(lines(NOTE), turn)))
    assert (document.text, document.metadata["format"]) == (NOTE + "\f", "picture")


def test_a_scan_of_16_bits_keeps_its_shades(saved):
    shades = np.array(printed(lines(NOTE)), np.uint16) * 200 + 3000
    assert saved("a.tif", encoded("TIFF", Image.fromarray(shades)))[0].text == NOTE + "\f"


def test_a_skewed_scan_keeps_its_table(saved, caplog):
    rows = [("", "2023", "2024"), ("Rent", "1,200", "1,350"), ("Heating", "480", "515")]
    cells = (
        line(cell, 50 + 120 * x, 700 - 18 * y)
        for y, row in enumerate(rows)
        for x, cell in enumerate(row)
    )
    [document] = saved("a.pdf", mixed("Costs", printed("".join(cells), turn=2)))
    assert document.text == (
        "# Costs\f|  | 2023 | 2024 |\n| --- | --- | --- |\n"
        "| Rent | 1,200 | 1,350 |\n| Heating | 480 | 515 |\f"
    )
    assert document.metadata["ocr_pages"] == [2]
    assert "these pages were read by OCR: 2" in caplog.text


def test_columns_of_a_scan_are_read_one_by_one():
    texts = [
        (f"{side} column has its line number {number}", [x, y, x + 200, y + 12.5])
        for number in range(6)
        for side, x, y in [("left", 0, -13 * number), ("right", 220, -13 * number - 5)]
    ]
    found = [each.text.split()[0] for each in ocr.lines_of(Scan(texts, []))]
    assert found == ["left"] * 6 + ["right"] * 6


def test_a_picture_with_no_text_or_too_many_pixels_is_refused(saved, monkeypatch):
    blank = Image.new("L", (200, 200), 255)
    with pytest.raises(InputError, match="could not read some or all of these pages: 1-2"):
        saved("a.tif", encoded("TIFF", blank, blank))
    monkeypatch.setattr(limits, "PICTURE_PIXELS", 1000)
    for name, format in [("a.jpg", "JPEG"), ("a.pdf", "PDF")]:
        with pytest.raises(InputError, match="over 1,000 pixels"):
            saved(name, encoded(format, blank))


class Folder:
    """Of scans that are each one shade of grey. OCR is counted, and reads the shade as a word."""

    def __init__(self, path, retriever):
        self.path, self.retriever = path, retriever
        self.read, self.found_meanwhile, self.stop_at = [], [], None
        path.mkdir()

    def recognise(self, image):
        if len(self.read) == self.stop_at:
            raise KeyboardInterrupt
        self.read.append(SHADES[round(image.mean() / 10)])
        self.found_meanwhile.append(self.ids("ferry"))
        return Scan([(self.read[-1], [0, 0, 50, 12.5])], [])

    def write(self, name, *shades, text=""):
        pages = [Image.new("L", (60, 80), 10 * shade) for shade in shades]
        content = mixed(text, *pages) if text else encoded("PDF", *pages)
        (self.path / name).write_bytes(content)
        os.utime(self.path / name, (1e9, 1e9))

    def ids(self, query):
        return sorted({hit.id for hit in self.retriever.search(query, mode="sparse")})

    def sync(self, **options):
        return sync(self.retriever, self.path, **options)

    def stored_pages(self):
        connection = sqlite3.connect(self.path.with_name("kb") / "catalogue.sqlite")
        return connection.execute("SELECT count(*) FROM source_scans").fetchone()[0]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    with HybridRetriever(tmp_path / "kb", model=None) as retriever:
        folder = Folder(tmp_path / "in", retriever)
        monkeypatch.setattr(ocr, "recognise", folder.recognise)
        yield folder


def test_a_sync_commits_all_other_text_first_and_reports_each_page(folder):
    folder.write("a.pdf", 1, 2, 3)
    folder.write("b.pdf", 4, text=NOTE)
    (folder.path / "z.txt").write_text(NOTE)
    (folder.path / "photo.png").write_bytes(encoded("PNG", Image.new("L", (9, 9))))
    reports = []
    result = folder.sync(progress=lambda done, total: reports.append((done, total)))
    assert folder.found_meanwhile == [["in/b.pdf", "in/z.txt"]] * 4
    assert (result.added, result.updated, result.failed) == (3, 0, {})
    assert result.skipped == ["in/photo.png"]
    assert result.notes == {
        "in/a.pdf": ["these pages were read by OCR: 1-3"],
        "in/b.pdf": ["these pages were read by OCR: 2"],
    }
    assert folder.ids("silver") == ["in/b.pdf"]
    assert sum(done > 0 for done, _ in reports) >= 5
    assert sum(done for done, _ in reports) == reports[0][1]


def test_no_page_is_read_twice_after_an_interruption_an_edit_or_a_move(folder):
    folder.write("a.pdf", 1, 2, 3, text=NOTE)
    folder.stop_at = 2
    with pytest.raises(KeyboardInterrupt):
        folder.sync()
    folder.stop_at = None
    folder.sync()
    assert folder.sync().files_read == 0
    folder.write("a.pdf", 2, 3, 4, text=NOTE)
    assert folder.sync().updated == 1
    shutil.move(folder.path / "a.pdf", folder.path / "b.pdf")
    assert not folder.sync().failed
    assert folder.read == ["coal", "slate", "ash", "silver"]
    assert (folder.ids("coal"), folder.ids("slate")) == ([], ["in/b.pdf"])
    assert folder.stored_pages() == 3
    forget(folder.retriever, folder.path)
    assert folder.stored_pages() == 0


def test_an_edited_scan_keeps_its_text_until_it_is_read(folder):
    folder.write("a.pdf", 1, text=NOTE)
    folder.sync()
    folder.write("a.pdf", 1, 2, text=NOTE)
    folder.stop_at = 1
    with pytest.raises(KeyboardInterrupt):
        folder.sync()
    assert folder.ids("coal") == ["in/a.pdf"]


@pytest.mark.parametrize("text", ["", NOTE])
def test_a_renamed_folder_of_scans_is_no_large_deletion(folder, text):
    (folder.path / "old").mkdir()
    for number in range(11):
        folder.write(f"old/{number}.pdf", 1, text=text)
    folder.sync()
    shutil.move(folder.path / "old", folder.path / "new")
    result = folder.sync()
    assert (result.added, result.removed, result.failed, len(folder.read)) == (11, 11, {}, 1)


def test_a_copy_of_a_restricted_scan_is_not_indexed_without_its_metadata(folder):
    (folder.path / "hr").mkdir()
    folder.write("hr/a.pdf", 1)
    sync(folder.retriever, folder.path / "hr", metadata={"access": "hr"})
    shutil.copy(folder.path / "hr/a.pdf", folder.path / "b.pdf")
    assert list(folder.sync().failed) == ["in/b.pdf"]
    assert len(folder.ids("coal")) == 1


def test_skipped_scans_are_read_once_the_extra_is_installed(folder, monkeypatch):
    folder.write("a.pdf", 1)
    folder.write("b.pdf", 2, text=NOTE)
    version = formats._installed_version
    with monkeypatch.context() as patch:
        patch.setattr(ocr, "is_installed", lambda: False)
        patch.setattr(
            formats, "_installed_version", lambda name: version(name.replace("rapidocr", "absent"))
        )
        result = folder.sync()
    assert "hybrid-retriever[ocr]" in result.failed["in/a.pdf"]
    assert "hybrid-retriever[ocr]" in result.notes["in/b.pdf"][0]
    assert not folder.sync().failed
    assert folder.ids("coal slate") == ["in/a.pdf", "in/b.pdf"]
