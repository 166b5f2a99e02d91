"""Each figure keeps its row's label and its column's whole header, in every format."""

import io
import random
import re
import zipfile
from collections import Counter

import pytest
from conftest import shared
from sample_documents import docx, indexed, line, lines, pdf, xlsx, zipped

from hybrid_retriever.readers import read
from hybrid_retriever.readers.converters import pdf as pdf_reader


def rows(*texts, xs=(50, 250, 330, 410, 490), y=700, step=14, bold=False):
    """Each row is its cells with bars between them."""
    return "".join(
        line(cell.replace("(", r"\(").replace(")", r"\)"), x, y - step * number, 10, bold)
        for number, text in enumerate(texts)
        for x, cell in zip(xs, text.split("|"), strict=False)
        if cell
    )


def rule(left, bottom, right, top):
    return f"{left} {bottom} m {right} {top} l S "


def ruled(xs, ys):
    across = (rule(xs[0], y, xs[-1], y) for y in ys)
    return "".join([*across, *(rule(x, ys[0], x, ys[-1]) for x in xs)])


def tables(text):
    """As the rows that `rows` takes."""
    blocks = (block.split("\n") for block in re.split("\n\n|\f", text) if block.startswith("|"))
    return [[row[2:-2].replace(" | ", "|") for row in block[:1] + block[2:]] for block in blocks]


@pytest.fixture
def tables_in(saved):
    def find(name, content):
        return tables("\n\n".join(document.text for document in saved(name, content)))

    return find


FIGURES = ["Tea|120|30|110|25", "Milk|80|20|75|15", "Rice|60|10|55|5"]
GROUPED = "|2023 Sales|2023 Costs|2024 Sales|2024 Costs"


@pytest.mark.parametrize(
    "years",
    [
        line("2023", 290, 714, 10) + line("2024", 450, 714, 10),
        rows("|2023||2024", y=714),
        rows("||2023||2024", y=714),
        rows("|2023||2024", y=714) + rule(248, 711, 360, 711) + rule(408, 711, 520, 711),
    ],
    ids=["centred", "left", "right", "underlined"],
)
def test_a_name_over_a_group_is_in_each_columns_header(tables_in, years):
    page = years + rows("|Sales|Costs|Sales|Costs", *FIGURES)
    assert tables_in("a.pdf", pdf(page)) == [[GROUPED, *FIGURES]]


def test_signs_join_their_figures_and_labels_their_wrapped_lines(tables_in):
    page = rows(
        "(in millions)||2023||2024",
        "Income:",
        "Sales of goods and|||",
        "other services|$|1,200|$|(300)",
        "Rent ..........||45||-",
        xs=(50, 250, 290, 350, 390),
    )
    assert tables_in("a.pdf", pdf(page)) == [
        [
            "(in millions)|2023|2024",
            "Income:||",
            "Sales of goods and other services|$1,200|$(300)",
            "Rent|45|-",
        ]
    ]


def test_a_sign_that_is_drawn_after_its_figure_joins_it(tables_in):
    page = rows("|Amount|Share", "Sales", "Costs|50|20.0", xs=(50, 290, 390))
    page = page.replace("(Sales)Tj", "[(Sales) -21500 (250) 4500 ( $ ) -11700 (100.0)] TJ")
    assert tables_in("a.pdf", pdf(page)) == [["|Amount|Share", "Sales|$250|100.0", "Costs|50|20.0"]]


def test_the_first_line_of_one_name_is_not_its_groups(tables_in):
    page = rows("|2023||2024", "||Other||Other", "|Sales|costs|Sales|costs", *FIGURES)
    header = "|2023 Sales|2023 Other costs|2024 Sales|2024 Other costs"
    assert tables_in("a.pdf", pdf(page)) == [[header, *FIGURES]]


def test_a_header_is_found_above_section_labels_that_stand_apart(tables_in):
    page = rows("|A|B|C|D", "Shops") + rows("Food", *FIGURES, y=650)
    assert tables_in("a.pdf", pdf(page)) == [["|A|B|C|D", "Shops||||", "Food||||", *FIGURES]]


def test_names_that_look_like_figures_are_told_by_their_rule(tables_in):
    page = rows("Size|10|25|50|75", *FIGURES) + rule(45, 696, 520, 696)
    assert tables_in("a.pdf", pdf(page)) == [["Size|10|25|50|75", *FIGURES]]


def test_a_ruled_row_under_a_header_and_a_label_is_data(tables_in):
    page = rows("|A|B|C|D", "Food", *FIGURES) + rule(245, 696, 520, 696) + rule(45, 668, 520, 668)
    assert tables_in("a.pdf", pdf(page)) == [["|A|B|C|D", "Food||||", *FIGURES]]


def test_a_row_of_figures_is_never_a_header(tables_in):
    assert tables_in("a.pdf", pdf(rows(*FIGURES))) == [["||||", *FIGURES]]


def test_a_table_keeps_its_header_on_the_next_page_and_in_every_passage(saved):
    body = [f"Shop{number}|{number}1|{number}2|{number}3|{number}4" for number in range(10, 100)]
    header = rows("|North|South|East|West", y=714)
    [document] = saved("a.pdf", pdf(header + rows(*body[:45]), rows(*body[45:])))
    hit = indexed(document).search("Shop98")[0]
    assert hit.page == 2
    assert "| North | South | East | West |" in hit.table_header + hit.text


def test_a_ruled_table_of_words_keeps_its_cells(tables_in):
    xs = (50, 200, 350)
    first = rows("Fault|Cause|Cure", xs=xs, bold=True) + ruled((45, 195, 345, 500), (712, 696, 662))
    first += rows("No heat|The pilot light|Light it", "|has gone out", xs=xs, y=682)
    second = rows("Noise|Air|Bleed it", "Leak|A seal|Call us", xs=xs, step=16)
    second += ruled((45, 195, 345, 500), (712, 696, 680))
    assert tables_in("a.pdf", pdf(first, second)) == [
        ["Fault|Cause|Cure", "No heat|The pilot light has gone out|Light it"],
        ["Fault|Cause|Cure", "Noise|Air|Bleed it", "Leak|A seal|Call us"],
    ]


def test_rules_between_columns_alone_do_not_make_one_row(tables_in):
    page = rows("Item|A|B|C|D", *FIGURES) + ruled((45, 245, 325, 405, 485, 560), (712, 696, 650))
    assert tables_in("a.pdf", pdf(page)) == [["Item|A|B|C|D", *FIGURES]]


@pytest.mark.parametrize(
    "page",
    [
        lines(*["Sales rose to 1,200 in 2023, from 1,100 and 1,050"] * 6),
        rows("Scope ........|3", "Terms ........|17", "Fees ........|9"),
        rows("(a)|The rent is due in 30", "(b)|The deposit is 500", "(c)|Pets are welcome"),
        lines("A note in a frame.") + ruled((40, 300), (720, 680)),
        rows("|North|South", "2020", "2030", "0%|10%|20%|30%"),
        rows("|n|m", "f(x) =|x|y|(2)"),
    ],
    ids=["prose", "index", "list", "frame", "chart", "formula"],
)
def test_text_is_no_table(tables_in, page):
    assert tables_in("a.pdf", pdf(page)) == []


def test_hundreds_of_columns_get_no_header(tables_in):
    xs = range(0, 600, 5)
    page = line("Scale", 300, 703, 2)
    page += "".join(line("7", x, y, 2) for y in (700, 697, 694) for x in xs)
    assert all("Scale" not in table[0] for table in tables_in("a.pdf", pdf(page)))


def test_no_word_is_lost_or_moved_out_of_a_page(saved):
    chance = random.Random(0)
    cells = ["", "", "Tea", "of milk", "2023", "1,200", "$", "(45)", "%", "-", "(in millions)"]
    for _ in range(60):
        texts = ["|".join(chance.choices(cells, k=5)) for _ in range(chance.randint(2, 8))]
        page = rows(*texts, step=chance.choice([12, 20, 40])) + line("End", y=100)
        page += ruled((45, 245, 325), (712, 696, 670)) * chance.randint(0, 1)
        [document] = saved("a.pdf", pdf(page))
        assert set(re.findall(r"\w+", " ".join(texts))) <= set(re.findall(r"\w+", document.text))


def test_real_pages_lose_no_letter_to_their_tables(monkeypatch):
    def letters(file):
        return Counter(re.findall(r"\w", pdf_reader.from_pdf(file.read_bytes()).text))

    files = sorted(shared("data/pdf-tables").glob("*.pdf"))[::3]
    with_tables = list(map(letters, files))
    monkeypatch.setattr(pdf_reader, "with_tables", lambda lines, *_: lines)
    monkeypatch.setattr(pdf_reader.pdf_layout, "_is_table", lambda rows: False)
    assert all(letters(file) <= found for file, found in zip(files, with_tables, strict=True))


def html_table(*texts):
    """A cell's text may start with its attributes, in braces."""
    cell = re.compile(r"(?:\{(.*?)\})?([^|]*)(?:\||$)")
    body = "".join("<tr>" + cell.sub(r"<td \1>\2</td>", text) for text in texts)
    return f'<table border="0">{body}</table>'


def test_a_filings_html_table(tables_in):
    page = html_table(
        "||{colspan=7}Year ended",
        "||{colspan=2}2021|||{colspan=2}2020|",
        "Parts||$|413,320|||$|(300|)",
        "Margin||{colspan=2}12|%||{colspan=2}9|%",
    )
    assert tables_in("a.html", page) == [
        ["|Year ended 2021|Year ended 2020", "Parts|$413,320|$(300)", "Margin|12%|9%"]
    ]


@pytest.mark.parametrize(
    "texts",
    [
        ["Item|Currency|Price", "Tea|$|5", "Rum|CHF|9"],
        ["Item|Value|Unit", "Fat|5|%", "Salt|7|g"],
    ],
)
def test_a_sign_stays_in_a_column_that_has_its_own_name(tables_in, texts):
    assert tables_in("a.html", html_table(*texts)) == [texts]


@pytest.mark.parametrize(
    "body", [["Ann|Leeds|York", "Bob|Bath|Hull"], ["A|2019|2024", "B|2020|2025"]]
)
def test_a_first_row_of_words_does_not_join_a_name_that_spans(tables_in, body):
    page = html_table("Who|{colspan=2}Range", *body)
    assert tables_in("a.html", page) == [["Who|Range|Range", *body]]


def test_an_html_tables_footer_comes_last(tables_in):
    page = "<table><tfoot><tr><td>Total<td>9</tfoot><thead><tr><th>Item<th>Cost</thead>"
    page += "<tr><td>Tea<td>9"
    assert tables_in("a.html", page) == [["Item|Cost", "Tea|9", "Total|9"]]


def test_stray_tags_and_text_in_an_html_table_lose_nothing(saved):
    page = "<table>Prices<tbody><form><tr><th>Item<th>Cost</tr><p>in euros</p>"
    page += "<tr><div><td>Tea<td>9</div></tr></form></table>"
    assert saved("a.html", page)[0].text == (
        "Prices\n\nin euros\n\n| Item | Cost |\n| --- | --- |\n| Tea | 9 |"
    )


def test_html_row_headers_are_not_the_columns_header(tables_in):
    page = "<table><tr><th>Year<th>Month<th>Cost<tr><th rowspan=3>2025<tr><td>May<td>5<tr><td>June"
    page += "<td>6</table><table><tr><th>Kingdom<td>Animals<tr><th>Class<td>Birds</table>"
    assert tables_in("a.html", page) == [
        ["Year|Month|Cost", "2025|May|5", "2025|June|6"],
        ["|", "Kingdom|Animals", "Class|Birds"],
    ]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ("Pay Tax Net", ["|2007 €", "Pay|90", "Tax|20", "Net|70"]),
        ("Pay Tax Levy Dues Net", ["|2007", "Pay; Tax; Levy; Dues; Net|€; 90; 20; 70"]),
    ],
)
def test_the_lines_of_word_cells_are_paired_only_if_they_match(tables_in, labels, expected):
    def cell(text):
        return "".join(f"<w:p><w:r><w:t>{word}</w:t></w:r></w:p>" for word in text.split(" "))

    body = "".join(
        f"<w:tr><w:tc>{cell(left)}</w:tc><w:tc>{cell(right)}</w:tc></w:tr>"
        for left, right in [("", "2007"), (labels, "€ 90 20 70")]
    )
    assert tables_in("a.docx", docx(f"<w:tbl>{body}</w:tbl>")) == [expected]


def edited(book, *changes, **more):
    with zipfile.ZipFile(io.BytesIO(book)) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    for old, new in changes:
        parts = {name: text.replace(old, new) for name, text in parts.items()}
    return zipped(parts | more)


@pytest.mark.parametrize("merges", ["", '<mergeCell ref="B1:C1"/><mergeCell ref="D1:E1"/>'])
@pytest.mark.parametrize("gap", [[], [""]])
def test_a_sheets_records_are_named_by_both_header_rows(saved, merges, gap):
    body = [row.replace("|", ",") for row in FIGURES]
    book = xlsx(",FY23,,FY24", "Item,Sales,Costs,Sales,Costs", *gap, *body)
    book = edited(book, ("</sheetData>", f"</sheetData><mergeCells>{merges}</mergeCells>"))
    assert saved("a.xlsx", book)[2].text == (
        "Item: Rice\nFY23 Sales: 60\nFY23 Costs: 10\nFY24 Sales: 55\nFY24 Costs: 5"
    )


def test_a_second_header_of_dates_starts_another_table(saved):
    first = ["Item,Jan,Feb", "Tea,1,2", "Milk,3,4", "Rice,4,5"]
    [document] = saved("a.xlsx", xlsx(*first, "", "Item,2023-03-01,2023-04-01", "Rum,7,8"))
    assert tables(document.text)[1] == ["Item|2023-03-01|2023-04-01", "Rum|7|8"]


def test_a_first_record_with_an_empty_cell_is_no_header(saved):
    book = xlsx("Code,Item,Count", ",Tea,none", "B2,Milk,4", "C3,Rice,5")
    assert len(saved("a.xlsx", book)) == 3


@pytest.mark.parametrize(("column", "row"), [("H", 900_000), ("XFD", 1_048_576), ("XFD", 4_000)])
def test_a_stray_cell_far_away_is_read(saved, column, row):
    book = xlsx("Guest,Room,Nights", "Okafor,North,2", "Lind,South,4", "stray")
    book = edited(book, ('r="A4"', f'r="{column}{row}"'), ('r="4"', f'r="{row}"'))
    texts = [document.text for document in saved("a.xlsx", book)]
    assert texts[1:] == ["Guest: Lind\nRoom: South\nNights: 4", "# Data\n\nstray"]


@pytest.mark.parametrize(
    ("format", "value", "shown"),
    [(31, 43890, "2020-02-29"), (57, 43890, "2020-02-29"), (32, 0.5, "12:00")],
)
def test_asian_date_formats(saved, format, value, shown):
    styles = f'<cellXfs><xf numFmtId="0"/><xf numFmtId="{format}"/></cellXfs>'
    main = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
    link = 'Type="http://schemas.openxmlformats.org/officeDocument/2006/relationships/styles"'
    book = edited(
        xlsx("day"),
        ('t="inlineStr"><is><t>day</t></is>', f's="1"><v>{value}</v>'),
        ('"sheet.xml"/>', f'"sheet.xml"/><Relationship Id="s" {link} Target="styles.xml"/>'),
        **{"xl/styles.xml": f'<styleSheet xmlns="{main}">{styles}</styleSheet>'},
    )
    assert shown in saved("a.xlsx", book)[0].text


def test_a_sheets_page_header_is_kept_without_its_codes(saved):
    header = '&amp;L&amp;"Arial,Bold"&amp;12R&amp;&amp;D only&amp;RPage &amp;P of &amp;N'
    footer = f"</sheetData><headerFooter><oddHeader>{header}</oddHeader></headerFooter>"
    [document] = saved("a.xlsx", edited(xlsx("Plan"), ("</sheetData>", footer)))
    assert document.text == "# Data\n\nPlan\n\nR&D only"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("foo.pdf", "| Percent Fuel Savings Eliminate Stops |"),
        ("missing_values.pdf", "| Any Injury | 1.9 | 2.1 |  |  |"),
        ("ULTABEAUTY_2023Q4_EARNINGS.pdf", "| 2,014,270 | 62.4% | 1,702,059 | 62.4% |"),
        ("arabic.pdf", "ولاية"),
        ("testEXCEL_diagramData.xlsx", "SmartArt text#1."),
    ],
)
def test_public_files(name, text):
    assert any(text in document.text for document in read(shared(f"data/hard-files/{name}")))
