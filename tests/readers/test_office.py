"""The stored lease, deck and book are each one document, as different programs save it."""

from datetime import date

import pytest
from conftest import shared
from sample_documents import SAMPLES, docx, indexed, odt, pptx, sample, text_box, xlsx

from hybrid_retriever import limits
from hybrid_retriever.errors import InputError
from hybrid_retriever.readers import read

LEASE = """# Lease
# Terms
Rated for 10^5 cycles of H2O. ~~struck~~ [Comment: Check this figure]
\\# not a heading
1. One
2. Two
- Dot
## Fees
| Debit | Credit |
| --- | --- |
| 5 | 90 |
| 5 | 7 |
Thornfield Joinery
Reference TJ-5521"""


def paragraph(text, style="Normal"):
    return f'<w:p><w:pPr><w:pStyle w:val="{style}"/></w:pPr><w:r><w:t>{text}</w:t></w:r></w:p>'


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("docx-tracked", "Notice is twelve days.\n\nRent is monthly.\n\nPets are welcome."),
        ("docx-text-box", "Canal walk.\n\nMind the sluice"),
        ("docx-header-footer", "Your order is ready.\n\nThornfield Joinery\n\nReference TJ-5521"),
        ("docx-heading-numbers", "## 2.1 Late payment\n\nInterest accrues daily."),
        ("docx-clause-numbers", "\n3. Either side may give notice."),
        ("docx-checkboxes", "☒ Nut allergy\n\n☐ Gluten allergy"),
        ("docx-equations", "The load limit is $W=750$ kg."),
        ("docx-late-row", "| Debit | Credit |\n| --- | --- |\n|  | 90 |"),
        ("superscripts", "Rated for 10^5 cycles."),
    ],
)
def test_docx_is_as_word_shows_it(name, text):
    found = sample(f"{name}.docx").text
    assert found.endswith(text) if "numbers" in name else found == text


@pytest.mark.parametrize("format", ["docx", "doc", "odt", "rtf"])
def test_a_document_reads_the_same_in_each_format(format):
    document = sample(f"lease.{format}")
    assert (document.title, document.text.replace("\n\n", "\n")) == ("Lease", LEASE)


def test_numbers_follow_a_style_and_count_a_skipped_level(saved):
    levels = "".join(
        f'<w:lvl w:ilvl="{level}"><w:start w:val="1"/><w:numFmt w:val="decimal"/>'
        f'<w:lvlText w:val="{label}"/></w:lvl>'
        for level, label in enumerate(["%1", "%1.%2", "%1.%2.%3"])
    )
    numbering = f'<w:abstractNum w:abstractNumId="0">{levels}</w:abstractNum>'
    numbering += '<w:num w:numId="1"><w:abstractNumId w:val="0"/></w:num>'
    styles = "".join(
        f'<w:style w:type="paragraph" w:styleId="L{level}"><w:pPr><w:numPr>'
        f'<w:ilvl w:val="{level}"/><w:numId w:val="1"/></w:numPr></w:pPr></w:style>'
        for level in range(3)
    )
    body = "".join(paragraph("x", f"L{level}") for level in (0, 1, 0, 2, 1))
    [document] = saved("a.docx", docx(body, styles=styles, numbering=numbering))
    assert document.text.split()[::2] == ["1", "1.1", "2", "2.1.1", "2.2"]


def test_lists_of_one_definition_share_a_count_until_one_restarts(saved):
    rule = '<w:start w:val="1"/><w:numFmt w:val="lowerLetter"/><w:lvlText w:val="(%1)"/>'
    restart = '<w:lvlOverride w:ilvl="0"><w:startOverride w:val="1"/></w:lvlOverride>'
    numbering = (
        f'<w:abstractNum w:abstractNumId="0"><w:lvl w:ilvl="0">{rule}</w:lvl></w:abstractNum>'
    )
    for id, override in enumerate(["", "", restart], 1):
        numbering += f'<w:num w:numId="{id}"><w:abstractNumId w:val="0"/>{override}</w:num>'
    item = (
        '<w:p><w:pPr><w:numPr><w:numId w:val="{}"/></w:numPr></w:pPr><w:r><w:t>x</w:t></w:r></w:p>'
    )
    [document] = saved("a.docx", docx("".join(map(item.format, "12133")), numbering=numbering))
    assert document.text.split()[::2] == ["(a)", "(b)", "(c)", "(a)", "(b)"]


def test_a_table_of_contents_is_left_out(saved):
    styles = '<w:style w:styleId="Verzeichnis1"><w:name w:val="toc 1"/></w:style>'
    body = paragraph("Fees 2", "Verzeichnis1") + paragraph("Rent is due.")
    assert saved("a.docx", docx(body, styles=styles))[0].text == "Rent is due."


def test_symbols_and_unbreakable_hyphens_are_text(saved):
    run = (
        '<w:sym w:font="Wingdings" w:char="F0FE"/><w:noBreakHyphen/><w:t>5</w:t>'
        '<w:sym w:font="Symbol" w:char="F06D"/><w:t>m</w:t>'
    )
    assert saved("a.docx", docx(f"<w:p><w:r>{run}</w:r></w:p>"))[0].text == "☒-5μm"


def test_old_check_boxes_differ(saved):
    box = (
        '<w:p><w:r><w:fldChar w:fldCharType="begin"><w:ffData><w:checkBox><w:default w:val="0"/>'
        "{}</w:checkBox></w:ffData></w:fldChar></w:r><w:r><w:instrText>FORMCHECKBOX</w:instrText>"
        '</w:r><w:r><w:fldChar w:fldCharType="end"/></w:r><w:r><w:t>{}</w:t></w:r></w:p>'
    )
    [document] = saved("a.docx", docx(box.format("<w:checked/>", "Tea") + box.format("", "Milk")))
    assert document.text.split() == ["☒", "Tea", "☐", "Milk"]


@pytest.mark.parametrize("format", ["pptx", "odp"])
def test_a_slide_is_a_page(format):
    document = sample(f"deck.{format}")
    assert document.text.startswith("## Pumps\n\n- Rated for 10^5\n\nSay hello\f\f")
    retriever = indexed(document)
    hits = [retriever.search(query)[0] for query in ("title", "shut")]
    assert [(hit.page, hit.headings) for hit in hits] == [(3, ("Slide 3",)), (5, ("Valves",))]


@pytest.mark.parametrize("format", ["xlsx", "ods"])
def test_cells_are_as_their_sheet_shows_them(format, caplog):
    first, _, filtered, rest, free = read(SAMPLES / f"book.{format}")
    assert (first.id, first.title) == (f"book.{format}#Orders#1", f"book.{format}, Orders")
    assert first.text == (
        "Item: Gasket\nSold: 2024-03-01\nShare: 15.5%\nPrice: $1,234.50\nTotal: 2469\n"
        "Code: 00042\nOk: TRUE\nWhen: 2024-03-01 09:30:00"
    )
    assert (first.metadata["sheet"], first.metadata["Sold"]) == ("Orders", date(2024, 3, 1))
    assert rest.text == "# Orders\n\n[Comment: cell remark]"
    assert filtered.text.startswith("Item: Hidden row")
    assert " ".join(free.text.split()) == (
        "# Free form Budget 2024 Owner | Estates | Line | Q1 | Q2 | | --- | --- | --- | "
        "| Rent | 0.3 | 12 | Stray | note second"
    )
    assert "hidden sheets are left out: 'Secret'" in caplog.text
    assert caplog.text.count("hidden rows and columns are read") == 1


@pytest.mark.parametrize("format", ["xls", "ods"])
def test_a_sheets_page_header_and_footer_are_kept_without_their_fields(format, caplog):
    [document] = read(SAMPLES / f"margins.{format}")
    assert document.text == "# Data\n\nPlan\n\nR&D only\nŁódź office"
    assert "hidden" not in caplog.text


def test_an_xls_has_the_rows_of_its_xlsx(caplog):
    old, new = ([each.text for each in read(SAMPLES / f"book.{end}")] for end in ("xls", "xlsx"))
    assert old == [text for text in new if "Comment" not in text]
    assert "book.xls: hidden sheets are left out: 'Secret'" in caplog.text
    assert "book.xls: its hidden rows and columns are read" in caplog.text
    assert "book.xls: its comments and text boxes are left out" in caplog.text


def test_a_doc_has_no_hidden_or_deleted_text():
    assert sample("dose.doc").text == (
        "Dose 50 µg, 10^5 日本語 café. 60 days.\n\nBoxed\n\nEnd[^1]\n\n[^1]: A note\n\n"
        "See p. 12 for 30 day refund terms"
    )


def test_a_ppt_has_its_slides_as_pages(caplog):
    [hit] = indexed(sample("deck.ppt")).search("shut")
    assert (hit.page, hit.text.split()[-4:]) == (5, ["Valves", "-", "Shut", "them"])
    assert "hidden slides are left out: 4" in caplog.text


def test_a_large_old_file_is_refused_unread(monkeypatch):
    monkeypatch.setattr(limits, "LEGACY_OFFICE_BYTES", 1000)
    with pytest.raises(InputError, match="it has over"):
        sample("lease.doc")


def test_text_with_an_old_office_ending_is_text(saved):
    assert saved("a.xls", "part\tbin\ngasket\tA4\n")[0].metadata["bin"] == "A4"
    assert saved("Pose.msg", "float64 x\n")[0].text == "float64 x\n"


@pytest.mark.parametrize(
    "places", [[(1, 1), (1, 4), (1, 2), (1, 5)], [(1, 1), (6, 1), (1, 2), (6, 2)]]
)
def test_boxes_on_a_slide_follow_their_labels(saved, places):
    words = ["Allowed", "Forbidden", "Bicycles", "Scooters"]
    boxes = (text_box(word, *place) for word, place in zip(words, places, strict=True))
    [deck] = saved("a.pptx", pptx("".join(boxes)))
    assert deck.text.split() == ["Allowed", "Bicycles", "Forbidden", "Scooters"]


def test_an_odp_has_its_boxes_in_order_and_its_comments(saved):
    box = (
        '<draw:frame svg:x="1cm" svg:y="{}" svg:width="5cm" svg:height="1cm">'
        "<draw:text-box><text:p>{}</text:p></draw:text-box></draw:frame>"
    )
    shapes = box.format("1cm", "One") + box.format("2in", "Three") + box.format("30mm", "Two")
    shapes += "<office:annotation><text:p>Why?</text:p></office:annotation>"
    [deck] = saved("a.odp", odt(f"<draw:page>{shapes}</draw:page>", kind="presentation"))
    assert deck.text == "One\n\nTwo\n\nThree\n\n[Comment: Why?]\f"


def test_a_comment_on_a_slide_is_kept(saved):
    deck = pptx(text_box("May"), comments="<p:cm><p:text>Postponed.</p:text></p:cm>")
    assert saved("a.pptx", deck)[0].text == "May\n\n[Comment: Postponed.]\f"


def test_a_word_with_ruby_is_whole(saved):
    ruby = "<w:r><w:ruby><w:rt><w:r><w:t>{}</w:t></w:r></w:rt><w:rubyBase><w:r><w:t>{}</w:t></w:r>"
    ruby += "</w:rubyBase></w:ruby></w:r>"
    open_ruby = (
        "<text:ruby><text:ruby-base>東</text:ruby-base><text:ruby-text>とう</text:ruby-text>"
    )
    files = {
        "a.docx": docx(f"<w:p>{ruby.format('とう', '東')}{ruby.format('きょう', '京')}</w:p>"),
        "a.odt": odt(f"<text:p>{open_ruby}</text:ruby>京</text:p>"),
        "a.html": "<ruby>東<rp>(<rt>とう<rp>)</ruby><ruby><rb>京<rt>きょう</ruby>",
    }
    assert {saved(name, files[name])[0].text for name in files} == {"東京"}


def test_an_escaped_line_break_in_a_cell_is_white_space(saved):
    [sheet] = saved("a.xlsx", xlsx("One_x000D_\ntwo_x000D_three"))
    assert sheet.text.split()[2:] == ["One", "two", "three"]


@pytest.mark.parametrize(
    ("name", "text"),
    [("scatter-chart.pptx", "| 1st Qtr | 8.2 |"), ("testWORD_2006ml.docx", "| 4.4 |")],
)
def test_a_chart_is_its_data(name, text):
    assert text in next(read(shared(f"data/hard-files/{name}"))).text


def test_what_is_around_a_table_is_not_dropped(saved):
    rows = [f",{number},Part {number},{number}0" for number in range(1, 7)]
    sheet = [",Stock", ",id,text,count", *rows[:3], "", *rows[3:], ",,,210", "", "Checked"]
    *records, rest = saved("a.xlsx", xlsx(*sheet))
    assert [(each.id, each.text) for each in records] == [(n, f"Part {n}") for n in "123456"]
    assert rest.text == (
        "# Data\n\nStock\n\n| id | text | count |\n| --- | --- | --- |\n|  |  | 210 |\n\nChecked"
    )


def test_labels_and_their_values_are_no_records(saved):
    [document] = saved("a.xlsx", xlsx("Owner,Estates", "Due,March"))
    assert document.text.endswith("| Due | March |")


def test_an_rtf_list_gets_no_numbers_but_its_own(saved):
    level = r"{\listlevel\levelnfc0\levelstartat1{\leveltext\'02\'00.;}{\levelnumbers\'01;}}"
    lists = rf"{{\*\listtable{{\list{level}\listid1}}}}"
    lists += r"{\*\listoverridetable{\listoverride\listid1\listoverridecount0\ls1}}"
    item = r"\pard{\listtext\pard\plain \u8226\'95\tab}\ilvl0\ls1 %s\par"
    [document] = saved("a.rtf", r"{\rtf1\ansi" + lists + item % "Tea" + item % "Milk" + "}")
    assert document.text == "- Tea\n\n- Milk"
