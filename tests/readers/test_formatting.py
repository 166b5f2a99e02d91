"""Hidden text, tracked changes, symbol fonts and footers, in each format that can have them."""

import pytest
from sample_documents import SAMPLES, docx, indexed, odt, pptx, rtf, text_box, xlsx

from hybrid_retriever.readers import read
from hybrid_retriever.readers.converters.formatting import symbols


def run(text, properties=""):
    return f'<w:r><w:rPr>{properties}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def word(*runs, style="Normal", **parts):
    body = f'<w:p><w:pPr><w:pStyle w:val="{style}"/></w:pPr>{"".join(runs)}</w:p>'
    styles = "".join(
        f'<w:style w:styleId="{name}"><w:rPr>{properties}</w:rPr></w:style>'
        f'<w:style w:styleId="{name}2"><w:basedOn w:val="{name}"/></w:style>'
        for name, properties in {"Secret": "<w:vanish/>", "Greek": GREEK}.items()
    )
    return docx(body, styles=styles, **parts)


def styled(name):
    return f'<w:rStyle w:val="{name}"/>'


def field(code, result="2"):
    mark = '<w:r><w:fldChar w:fldCharType="{}"/></w:r>'.format
    code = f"<w:r><w:instrText> {code} </w:instrText></w:r>"
    return mark("begin") + code + mark("separate") + (result and run(result)) + mark("end")


def writer(body, footer=""):
    styles = "".join(
        f'<style:style style:name="{name}" style:family="{family}"><style:text-properties {own}/>'
        f'</style:style><style:style style:name="{name}2" style:family="{family}" '
        f'style:parent-style-name="{name}"/>'
        for family in ("text", "paragraph")
        for name, own in {
            "Secret": 'text:display="none"',
            "Shown": 'text:display="true"',
            "Greek": 'fo:font-family="Symbol"',
        }.items()
    )
    return odt(body, styles, footer)


def span(style, text):
    return f'<text:span text:style-name="{style}">{text}</text:span>'


def slide(*runs):
    runs = (f"<a:r><a:rPr>{properties}</a:rPr><a:t>{text}</a:t></a:r>" for text, properties in runs)
    return pptx(text_box("").replace("<a:p>", "<a:p>" + "".join(runs)))


def sheet(*runs):
    runs = (f'<r><rPr>{own}</rPr><t xml:space="preserve">{text}</t></r>' for text, own in runs)
    return xlsx(f"</t>{''.join(runs)}<t>")


GREEK = '<w:rFonts w:ascii="Symbol" w:hAnsi="Symbol"/>'
SHOWN = "<text:p>Fee 40</text:p>"
NOTE = "<text:note><text:note-body><text:p>25</text:p></text:note-body></text:note>"
MICROGRAMS = {
    "run.docx": word(run("50 "), run("m", GREEK), run("g")),
    "private.docx": word(run("50 "), run("\uf06d", GREEK), run("g")),
    "style.docx": word(run("50 "), run("m", styled("Greek2")), run("g")),
    "paragraph.docx": word(run("50 m"), run("g", '<w:rFonts w:ascii="Arial"/>'), style="Greek2"),
    "field.docx": word(run("50 "), field(r'SYMBOL 109 \f "Symbol" \s 12', ""), run("g")),
    "result.docx": word(run("50 "), field(r"SYMBOL 109 \f Symbol", "µ"), run("g")),
    "simple.docx": word(run("50 "), r'<w:fldSimple w:instr="SYMBOL 109 \f Symbol"/>', run("g")),
    "span.odt": writer(f"<text:p>50 {span('Greek2', 'm')}g</text:p>"),
    "group.rtf": rtf(r"50 {\f1 m}g"),
    "switch.rtf": rtf(r"50 \f1\'6d\f0 g"),
    "private.rtf": rtf(r"50 {\f1\u-3987\'3f}g"),
    "field.rtf": rtf(r'50 {\field{\*\fldinst SYMBOL 109 \\f "Symbol" \\s 12}{\fldrslt\f1\fs24}}g'),
    "unquoted.rtf": rtf(r"50 {\field{\*\fldinst SYMBOL 109 \\f Symbol}{\fldrslt }}g"),
    "font.html": "50 <FONT FACE=symbol><font size=2><b>m</b></font></FONT><font>g",
    "style.html": "<p style=\"font-family:'Symbol', serif\">50 m<i style='font:9pt Arial'>g</i>",
    "class.html": "<style>.a, span.b{font-family:Symbol}</style>50 <span class=a>m</span>g",
    "latin.pptx": slide(("50 ", ""), ("m", '<a:latin typeface="Symbol"/>'), ("g", "")),
    "sym.pptx": slide(("50 \uf06dg", '<a:sym typeface="Symbol"/>')),
}
HIDDEN = {
    "run.docx": word(run("Fee 40"), run("25", "<w:vanish/>")),
    "style.docx": word(run("Fee 40"), run("25", styled("Secret2"))),
    "paragraph.docx": word(run("Fee 40", '<w:vanish w:val="0"/>'), run("25"), style="Secret2"),
    "footnote.docx": word(
        run("Fee 40"),
        run("x", "<w:vanish/>").replace("</w:r>", '<w:footnoteReference w:id="1"/></w:r>'),
        footnotes=f'<w:footnote w:id="1"><w:p>{run("25")}</w:p></w:footnote>',
    ),
    "footer.docx": word(run("Fee 40"), footer=f"<w:p>{run('25', styled('Secret'))}</w:p>"),
    "span.odt": writer(f"<text:p>Fee {span('Secret2', '25' + NOTE)}40</text:p>"),
    "paragraph.odt": writer(SHOWN + '<text:h text:style-name="Secret2">25</text:h>'),
    "part.odt": writer(f'<text:p text:style-name="Secret">2{span("Shown", "Fee 40")}5</text:p>'),
    "section.odt": writer(
        SHOWN + '<text:section text:display="none"><text:p>25</text:p></text:section>'
    ),
    "field.odt": writer(
        SHOWN + '<text:p><text:hidden-paragraph text:is-hidden="true"/>25</text:p>'
    ),
    "footer.odt": writer(SHOWN, footer=span("Secret", "25")),
    "group.rtf": rtf(r"Fee {\v 2{\b 5}}40"),
    "after-super.rtf": rtf(r"Fee {\super\v 25}{\v\sub 25}40"),
    "switch.rtf": rtf(r"Fee \v 2\f1 5\v0\f0 4\v 25\plain 0"),
    "footnote.rtf": rtf(r"Fee 40{\v x\chftn{\footnote\pard\plain 25}}"),
    "footer.rtf": rtf(r"{\footer\pard\plain {\v 25}\par}Fee 40"),
    "after-binary.rtf": rtf(r"Fee 40{\v{\pict\bin2 }}}25}"),
    "slide.pptx": pptx(text_box("Fee 40"), text_box("25"), hidden=[2]),
    "shape.pptx": pptx(text_box("Fee 40") + text_box("25").replace("name=", 'hidden="1" name=')),
}
TERMS = "See p. 12 for 30 day refund terms"
FOOTERS = {
    "a.docx": word(
        run("Fee"),
        footer=f"<w:p>{run(TERMS + ' Page ')}{field('PAGE')}{run(' of ')}{field('NUMPAGES')}</w:p>",
    ),
    "a.odt": writer("<text:p>Fee</text:p>", TERMS + " Page <text:page-number>2</text:page-number>"),
    "a.rtf": rtf(
        r"{\footer " + TERMS + r"\tab{\field{\*\fldinst{ PAGE }}{\fldrslt{\b 2}}}\par}Fee"
    ),
    "a.html": f"<body><p>Fee</p><footer>{TERMS}</footer>",
    "links.html": f"<p>Fee<footer><ul>{'<li><a href=a>Our other shops</a>' * 9}</ul><p>{TERMS}",
}


@pytest.mark.parametrize("name", MICROGRAMS)
def test_text_in_the_symbol_font_is_what_it_shows(saved, name):
    [document] = saved(name, MICROGRAMS[name])
    assert document.text.strip() in ("50 \N{MICRO SIGN}g", "50 \N{GREEK SMALL LETTER MU}g")


def test_the_micro_sign_finds_the_greek_letter(saved):
    assert indexed(saved("a.rtf", MICROGRAMS["private.rtf"])).search("\xb5g", typos=False)


def test_the_symbol_table_agrees_with_that_of_pypdf():
    from pypdf._codecs import charset_encoding

    theirs, ours = list(charset_encoding["/Symbol"]), symbols("Symbol")
    theirs[0xA4] = "\N{FRACTION SLASH}"  # pypdf 6.16 has the division slash, of the same shape
    public = [code for code in ours if code < 256 and theirs[code] < "\ue000"]
    # For these, Unicode has two characters of one shape, or the font has none.
    assert {ours[code] for code in public if ours[code] != theirs[code]} == set(
        "ΔΩ⟨⟩\N{MICRO SIGN} "
    )


@pytest.mark.parametrize("font", ["Segoe UI Symbol", "Arial, Symbol", "Symbola"])
def test_other_fonts_change_nothing(saved, font):
    assert saved("a.html", f"<p style='font-family:{font}'>50 mg")[0].text == "50 mg"


@pytest.mark.parametrize("name", HIDDEN)
def test_hidden_text_is_left_out_and_named(saved, caplog, name):
    [document] = saved(name, HIDDEN[name])
    assert document.text.strip() == "Fee 40"
    assert "hidden" in caplog.text


@pytest.mark.parametrize("format", ["pptx", "odp"])
def test_a_hidden_slide_keeps_its_number(format, caplog):
    [document] = read(SAMPLES / f"deck.{format}")
    assert document.text.split("\f")[3] == ""
    assert "hidden slides are left out: 4" in caplog.text


def test_tracked_changes_give_the_final_text(saved, caplog):
    change = "<text:p>30</text:p>"
    change = f"<text:changed-region><text:deletion>{change}</text:deletion></text:changed-region>"
    files = {
        "a.rtf": rtf(r"{\deleted 30}{\revised 60} days"),
        "b.rtf": rtf(r"\deleted\revauthdel1 3{\super 0}\deleted0 60 {\mvf 7}days"),
        "a.odt": writer(
            f"<text:tracked-changes>{change}</text:tracked-changes><text:p>60 days</text:p>"
        ),
        "a.docx": word(f"<w:moveFrom>{run('30')}</w:moveFrom>", run("60 days")),
        "b.docx": word(footer=f"<w:p><w:moveFrom>{run('30')}</w:moveFrom>{run('60 days')}</w:p>"),
    }
    assert {saved(name, files[name])[0].text for name in files} == {"60 days"}
    assert not caplog.text


def test_an_embedded_file_is_named(saved, caplog):
    saved("a.rtf", rtf(r"Fee{\object\objemb{\*\objdata 00}}"))
    assert "embedded in it are left out" in caplog.text


@pytest.mark.parametrize("name", FOOTERS)
def test_a_footer_loses_only_its_page_number_and_its_menu(saved, name):
    assert saved(name, FOOTERS[name])[0].text == f"Fee\n\n{TERMS}"


@pytest.mark.parametrize(
    ("runs", "text"),
    [
        ([("50 ", ""), ("m", '<rFont val="Symbol"/>'), ("g", "")], "50 \N{MICRO SIGN}g"),
        ([("10", ""), ("5", '<vertAlign val="superscript"/>')], "10^5"),
        ([("30", "<strike/>"), ("60", '<strike val="0"/>')], "~~30~~60"),
    ],
)
def test_the_parts_of_a_cell_keep_their_formatting(saved, runs, text):
    assert saved("a.xlsx", sheet(*runs))[0].text == f"# Data\n\n{text}"


@pytest.mark.parametrize(("half_points", "text"), [(8, "10^4"), (1, "104")])
def test_raised_text_is_a_superscript(saved, half_points, text):
    raised = run("4", f'<w:position w:val="{half_points}"/>')
    assert saved("a.docx", word(run("10"), raised))[0].text == text
