import pytest
from sample_documents import indexed, line, lines, pdf, sample

from hybrid_retriever.readers.converters import ocr

SCAN = "q 600 0 0 800 0 0 cm/Scan Do Q "
FERRY = (
    "The ferry leaves the north pier at seven and calls at both islands on the way to the old "
    "lighthouse.\n\nBicycles travel free on weekdays but need a ticket on Sundays and on all "
    "public holidays."
)


@pytest.fixture
def no_ocr(monkeypatch):
    monkeypatch.setattr(ocr, "is_installed", lambda: False)


@pytest.fixture
def text_of(saved):
    return lambda *pages, **options: saved("a.pdf", pdf(*pages, **options))[0].text


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("columns", FERRY),
        ("columns-by-row", FERRY),
        ("ligatures", "Heavy traffic near the coffee and fig stall."),
        ("ligatures-unmapped", "The office is shut."),
        ("loose-accents", "Die Brücke ist gesperrt."),
        ("lam-alef", "وصل الطلاب"),
        ("hebrew", "הרכבת יוצאת בבוקר"),
        ("form", "Vessel name: Kittiwake"),
    ],
)
def test_text_is_as_the_page_shows_it(name, text):
    assert sample(f"pdf-{name}.pdf").text == text + "\f"


@pytest.mark.parametrize(
    ("name", "query", "page"),
    [
        ("broken-word", "greenhouse", 1),
        ("real-hyphen", "frost", 1),
        ("real-hyphen", "resistant", 1),
        ("sentence-over-pages", "checkout", 2),
        ("running-header", "boiler warranty", 4),
    ],
)
def test_a_search_finds_the_page(name, query, page):
    assert indexed(sample(f"pdf-{name}.pdf")).search(query)[0].page == page


def test_a_broken_word_is_joined_if_the_document_spells_it_so(text_of):
    text = text_of(lines("Check the ther-", "mostat. A thermostat is frost-", "proof."))
    assert text == "Check the thermostat. A thermostat is frost-proof.\f"
    assert text_of(lines("A valve, or val-"), lines("ve, shuts.")) == "A valve, or valve,\fshuts.\f"


def test_headings_go_by_size_and_number(saved):
    body = "Text that is long enough to be the body of the page."
    first = line("Pumps", y=760, size=20) + line("1 Care", y=730, bold=True) + line(body)
    second = line("1.1 Oil", y=730, bold=True) + lines("# stop it first", body)
    second += line("Warning", y=650, bold=True) + line("Wear gloves.", y=630)
    [document] = saved("a.pdf", pdf(first, "", second))
    [hit] = indexed(document).search("gloves")
    assert (hit.title, hit.page, hit.headings) == (
        "Field manual",
        3,
        ("Pumps", "1 Care", "1.1 Oil"),
    )


def test_a_heading_that_is_drawn_last_heads_what_is_under_it(text_of):
    text = text_of(lines("Rent is due monthly.") + line("Fees", y=730, size=16))
    assert text == "# Fees\n\nRent is due monthly.\f"


def test_cells_stay_in_their_columns(text_of):
    rows = [("Item", "Debit", "Credit"), ("Rent", "40", ""), ("Refund", "", "90")]
    cells = (
        line(cell, 50 + 100 * x, 700 - 16 * y)
        for y, row in enumerate(rows)
        for x, cell in enumerate(row)
    )
    assert text_of("".join(cells)) == (
        "| Item | Debit | Credit |\n| --- | --- | --- |\n| Rent | 40 |  |\n| Refund |  | 90 |\f"
    )


@pytest.mark.parametrize("turn", ["", "0 1 -1 0 750 0 cm "])
def test_a_superscript_is_no_digit_of_its_number(text_of, turn):
    page = "BT/F 12 Tf 50 700 Td(Rated for 10)Tj/F 8 Tf 4 Ts(5)Tj/F 12 Tf 0 Ts( cycles.)Tj ET"
    assert text_of(turn + page) == "Rated for 10^5 cycles.\f"


def test_running_lines_leave_a_sentence_whole_and_are_kept_once(text_of):
    bodies = ["The deposit is", "forty euros. It is returned.", "Park behind the mill."]
    pages = [
        line("Ref TJ-5521", y=770) + line(body) + line(f"Page {number} of 3", y=30)
        for number, body in enumerate(bodies, 1)
    ]
    assert text_of(*pages) == f"{bodies[0]}\f{bodies[1]}\n\nRef TJ-5521\f{bodies[2]}\f"


def test_a_footers_own_numbers_stay(text_of):
    footer = "See p. 12 for 30 day refund terms"
    text = text_of(*[lines(f"Order {number} is paid.") + line(footer, y=30) for number in "123"])
    assert text.count(footer) == 1


def test_a_running_heading_and_page_numbers_under_the_text_are_no_passages(text_of):
    pages = [
        line("Notes to the accounts", y=640, size=16)
        + line(f"Note {number} is about the stock that was counted in May.", y=600)
        + line(f"F-{number}", y=500 - 50 * number)
        for number in range(1, 5)
    ]
    text = text_of(*pages)
    assert (text.count("Notes to the accounts"), text.count("F-")) == (1, 0)
    assert text.startswith("# Notes to the accounts")


def test_headings_that_share_their_first_line_stay_whole(text_of):
    body = "The figures for the year are in the table on this page."
    pages = [
        line("Acme Inc.", y=640, size=16) + line(name, y=622, size=16) + line(body, y=580)
        for name in ("Income", "Cash flows")
    ]
    assert "# Acme Inc. Cash flows" in text_of(*pages).replace("\n", " ")


def test_a_line_that_pages_share_in_their_body_stays(text_of):
    pages = [line(f"Invoice {number}") + line("Paid", y=500) for number in range(1001, 1005)]
    assert text_of(*pages) == "".join(f"Invoice {n}\n\nPaid\f" for n in range(1001, 1005))


def test_fields_with_no_appearance_and_comments_are_read(text_of):
    box = "/Subtype/Widget/FT/Btn/T({0})/V/{1}/AS/{1}/AP<</N<</Yes 7 0 R>>>>/Rect[30 {2} 42 {3}]"
    annotations = [
        box.format("a", "Yes", 698, 710),
        box.format("b", "Off", 684, 696),
        "/Subtype/Widget/FT/Tx/T(t1)/TU(Doctor)/V(None)/Rect[50 600 200 612]",
        "/Subtype/Text/Contents(Ask again)/Rect[50 500 60 510]",
    ]
    text = text_of(lines("Nuts", "Gluten"), annotations=annotations)
    assert " ".join(text.split()) == "☒ Nuts ☐ Gluten Doctor: None [Comment: Ask again]"


@pytest.mark.usefixtures("no_ocr")
def test_scanned_pages_are_reported(text_of, caplog):
    text_of(lines("Text"), SCAN, "", SCAN + lines("Scanned by the library"))
    assert "these pages are pictures, and need OCR: 2, 4" in caplog.text


@pytest.mark.usefixtures("no_ocr")
def test_a_page_of_shapes_alone_is_reported(text_of, caplog):
    text_of(lines("Text"), "50 700 m 60 720 l 70 700 l f", "")
    assert "need OCR: 2;" in caplog.text


def test_the_authors_on_a_title_page_head_nothing(text_of):
    cover = line("Kiln manual", size=30) + line("Stoke Pottery Team", y=500, size=20)
    page = line("1 Firing", y=740, size=16) + lines(*["Heat it slowly, and keep it shut."] * 5)
    assert text_of(cover, page).startswith("# Kiln manual\n\nStoke Pottery Team\f## 1 Firing\n")


@pytest.mark.usefixtures("no_ocr")
def test_a_page_of_check_boxes_is_not_taken_for_unreadable_glyphs(saved):
    page = pdf(lines(*["@ Yes @ No"] * 15))
    wingdings = b"/Helvetica/Encoding<</Differences[64/uniF0A8]>>>>"
    [document] = saved("a.pdf", page.replace(b"/Helvetica>>", wingdings))
    assert document.text.count("☐ Yes ☐ No") == 15
