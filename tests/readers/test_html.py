"""Web pages, and the formats that hold them: EPUB and e-mail."""

from datetime import UTC, date, datetime
from email.message import EmailMessage
from itertools import accumulate
from textwrap import indent

import pytest
from sample_documents import SAMPLES, indexed, sample, zipped

from hybrid_retriever.errors import InputError
from hybrid_retriever.readers import read

LINKS = "<a href='a'>Home</a> <a href='b'>Shop</a>"


def test_headings_and_code_are_kept(saved):
    [document] = saved(
        "page.html",
        "<html><head><title>Site</title><style>p {}</style></head><body><nav>Home</nav><form>"
        "<h1>Set-up</h1><p>Call <a href='x.html'><b>max_retry</b></a>\n&amp; wait.</p>"
        "<script>track()</script><h2>Shell</h2><pre># run\nmake</pre></form></body></html>",
    )
    assert document.title == "Set-up"
    assert (
        document.text == "# Set-up\n\nCall max_retry & wait.\n\n## Shell\n\n```\n# run\nmake\n```"
    )
    assert saved("bare.htm", "<title>Site</title><p>Text</p>")[0].title == "Site"


def test_a_pages_own_header_and_side_box_are_content():
    assert sample("html-header.html").text == (
        "# Kiln safety\n\nWear goggles.\n\nLet it cool overnight.\n\nPeak heat is 1260 C."
    )


@pytest.mark.parametrize(
    ("html", "text"),
    [
        ("<p hidden>One</p><div style='display:none'>Two</div>", "One\n\nTwo"),
        ("<hr><p>One</p><hr><p>Two</p>", "One\n\nTwo"),
        pytest.param("<font>a " * 3000 + "end", "a " * 3000 + "end", id="open fonts"),
        pytest.param("<div>" * 900 + "<p>end", "end", id="open divs"),
        ("<html><body><p>One</p></body></html><p>Two</p>", "One\n\nTwo"),
        ("<p>a&#1;b\x0cc</p>", "a b c"),
        ("<p>If <![CDATA[a && b > c]]>.</p>", "If a && b > c."),
        ("<p># not a heading</p>", "\\# not a heading"),
        ("$40<sup>2</sup>, 2<sup>n + 1</sup>, 1<sup>st</sup>", "$40^2, 2^(n + 1), 1st"),
        ("H<sub>2</sub>O, 101<sub>2</sub>", "H2O, 101_2"),
        ("<style>.c{vertical-align:super}</style>10<span class=c>5</span>", "10^5"),
        ("<input type=checkbox checked>Tea <input type=checkbox>Milk", "☒ Tea ☐ Milk"),
        ("Port <select><option>A<option selected>B</select><input value=7>", "Port B 7"),
        ("<ol type=a start=3><li>x<li value=7>y</ol>", "- (c) x\n- (g) y"),
        ("<ol reversed type=I><li>x<li>y</ol>", "- (II) x\n- (I) y"),
        (
            "<table><tr><th>A<th>B<tr><td rowspan=2>1<td>2<tr><td><img alt=Yes></table>",
            "| A | B |\n| --- | --- |\n| 1 | 2 |\n| 1 | Yes |",
        ),
        (
            "<table><tr><th>A<th>B<tr><td><math><mfrac><mn>1</mn><mn>2</mn></mfrac></math> cup"
            "<td><math><msup><mn>10</mn><mn>5</mn></msup></math></table>",
            "| A | B |\n| --- | --- |\n| 1/2 cup | 10^5 |",
        ),
        ("<table><tr><td><h2>Fees</h2><p>One<tr><td><p>Two</table>", "## Fees\n\nOne\n\nTwo"),
        (f"<div class=menu>{LINKS}</div><p>See {LINKS}</p>", "See Home Shop"),
        (f"<div class=sidebar>We open at nine. {LINKS}</div>", "We open at nine. Home Shop"),
        ("<ul><li><a href=#a>Fees</a><li><a href=#b>Rent</a></ul><p>Text", "Text"),
        ("<p>Next: <a accesskey=n href=b>Rent</a></p><p>Text", "Text"),
        ("<nav>Home<main>Never closed</main>", "Home\n\nNever closed"),
        ("<h2 id=f>Fees<a href=#f>¶</a></h2>", "## Fees {#f}"),
        ("<section id=s><span></span><h2>Fees</h2></section>", "## Fees {#s}"),
        ("<a name=n></a><h2>Fees</h2>", "## Fees {#n}"),
    ],
)
def test_a_page_is_read_as_it_shows(saved, html, text):
    assert saved("a.html", html)[0].text == text


@pytest.mark.parametrize("depth", [1500, 5000])
def test_a_page_that_is_nested_too_deeply_is_refused(saved, depth):
    with pytest.raises(InputError, match="nested too deeply"):
        saved("a.html", "<div>" * depth + "end")


def test_the_pages_own_charset_counts(saved):
    assert saved("a.html", '<meta charset="koi8-r">Чай'.encode("koi8-r"))[0].text == "Чай"


@pytest.mark.parametrize("box", ["div class=note", "div class=x", "aside"])
def test_a_boxs_heading_does_not_head_what_follows_it(saved, box):
    html = f"<h2>Fees</h2><p>One.</p><{box}><h3>Mind</h3><p>Two.</p></{box.split()[0]}><p>Three."
    assert saved("a.html", html)[0].text == "## Fees\n\nOne.\n\nMind\n\nTwo.\n\nThree."


def test_an_epub_is_read_in_the_order_of_its_spine(saved):
    assert "Rated for 10^5 cycles" in sample("lease.epub").text
    items = "".join(f'<item id="{n}" href="{n}%20.xhtml" media-type="text/html"/>' for n in "ab")
    parts = {
        "META-INF/container.xml": '<container><rootfile full-path="x/b.opf"/></container>',
        "x/b.opf": f'<p><title>Tides</title>{items}<itemref idref="b"/><itemref idref="a"/></p>',
        "x/a .xhtml": "<head><title/><script src='x'/></head><p>Ebb, café</p>",
        "x/b .xhtml": "<h1 id='f'>Flood</h1>",
    }
    [document] = saved("a.epub", zipped(parts))
    assert (document.title, document.text) == ("Tides", "# Flood\n\nEbb, café")
    lock = {"META-INF/encryption.xml": '<e><CipherReference URI="x/a%20.xhtml"/></e>'}
    with pytest.raises(InputError, match="DRM"):
        saved("a.epub", zipped(parts | lock))


def message(subject="Café", **options):
    mail = EmailMessage()
    mail["Subject"], mail["From"] = subject, "shop@example.com"
    mail.set_content("Crème is in.", **options)
    return mail


@pytest.mark.parametrize("name", ["a.eml", "a"])
@pytest.mark.parametrize("charset", ["utf-8", "latin-1"])
@pytest.mark.parametrize("cte", ["base64", "quoted-printable", "8bit"])
def test_mail_is_decoded(saved, name, charset, cte):
    [document] = saved(name, message(charset=charset, cte=cte).as_bytes())
    assert document.text == "# Café\n\nFrom: shop@example.com\n\nCrème is in."


def test_attachments_are_read_or_reported(saved, caplog):
    mail = message()
    mail.add_alternative("<p>Crème is <b>in</b>.</p>", subtype="html")
    form = (SAMPLES / "pdf-form.pdf").read_bytes()
    for name, data in {"form.pdf": form, "cut.pdf": form[:40], "a.bin": b"\0"}.items():
        mail.add_attachment(data, "application", "octet-stream", filename=name)
    [document] = saved("a.eml", mail.as_bytes())
    assert "\n\nCrème is in.\n\n## Attachment: form.pdf\n\nVessel name: Kittiwake" in document.text
    assert document.text.count("Crème") == 1
    assert "'cut.pdf' is left out: it is damaged" in caplog.text
    assert "'a.bin' is left out" in caplog.text


def test_a_mailbox_is_a_document_for_each_message(saved):
    box = b"".join(b"From - Mon\n" + message(each).as_bytes() + b"\n" for each in ("One", "Two"))
    found = [(each.id, each.title) for each in saved("a.mbox", box)]
    assert found == [("a.mbox#1", "One"), ("a.mbox#2", "Two")]


ENVELOPE = "From ada@example.com Tue Mar  4 09:00:00 2025\n"


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "line", ["From Monday on", ">From Monday on", "From Mon 09:00 on\nNote: keys", "From a@b.org"]
)
def test_a_body_line_does_not_start_a_message(saved, line, end):
    box = f"{ENVELOPE}Subject: One\n\nHi.\n\n{line}\nBye.\n\n{ENVELOPE}Subject: Two\n\nHo.\n"
    first, second = saved("a.mbox", box.replace("\n", end))
    assert (first.text, second.title) == (f"# One\n\nHi.\n\n{line.lstrip('>')}\nBye.", "Two")


@pytest.mark.parametrize(
    "header",
    [
        *("Cc: .Sales <s@x.org>", 'To: "', "From: a@[", "Date: 99 Foo 99999999999"),
        *("Content-Type: text/plain; name*", "Content-Disposition: inline; a*"),
    ],
)
def test_a_malformed_header_loses_nothing(saved, header):
    first, second = saved("a.mbox", f"{ENVELOPE}{header}\n\nOne.\n\n{ENVELOPE}To: b\n\nTwo.\n")
    assert first.text.endswith("One.") and second.text.endswith("Two.")
    assert header.startswith("Content") or header in first.text


def test_a_message_that_cannot_be_read_loses_no_other(tmp_path, caplog):
    nested = "Content-Type: message/rfc822\n\n" * 2000
    (tmp_path / "a.mbox").write_text(f"{ENVELOPE}{nested}{ENVELOPE}To: b\n\nTwo.\n")
    assert [each.text for each in read(tmp_path)] == ["To: b\n\nTwo."]
    assert "message 1: it is damaged" in caplog.text


@pytest.mark.parametrize("kind", ["related", "alternative", "mixed"])
def test_an_attachment_is_read_or_named_wherever_it_is(saved, caplog, kind):
    mail = message()
    mail.add_attachment(rb"{\rtf1 Fees rise.}", "application", "rtf", filename="terms.rtf")
    mail.add_attachment(b"GIF89a", "image", "gif", filename="plan.gif")
    [document] = saved("a.eml", mail.as_bytes().replace(b"/mixed", f"/{kind}".encode()))
    assert document.text.endswith("Crème is in.\n\n## Attachment: terms.rtf\n\nFees rise.")
    assert "plan.gif" in caplog.text


def test_the_plain_version_is_read_if_the_other_is_only_a_picture(saved):
    mail = message()
    mail.add_alternative("<img src=cid:1>", subtype="html")
    assert saved("a.eml", mail.as_bytes())[0].text.endswith("Crème is in.")


@pytest.mark.parametrize("kind", ["octet-stream", "vnd.ms-excel"])
def test_a_text_attachment_is_read_whatever_its_label(saved, kind):
    mail = message()
    mail.add_attachment(b"part,bin\r\ngasket,A4", "application", kind, filename="stock.csv")
    assert saved("a.eml", mail.as_bytes())[0].text.endswith("stock.csv\n\npart,bin\ngasket,A4")


def test_an_attached_message_in_base64_is_decoded(saved):
    mail = message()
    mail.add_attachment(message("Inner").as_bytes(), "application", "octet-stream")
    data = mail.as_bytes().replace(b"application/octet-stream", b"message/rfc822")
    assert "# Inner\n" in saved("a.eml", data)[0].text


def test_an_outlook_message_is_mail():
    mail = sample("order.msg")
    assert mail.title == "Café"
    assert mail.text.endswith("Crème is in.\n\n## Attachment: stock.csv\n\npart,bin\ngasket,A4")
    assert mail.metadata["sender"] == "ada@example.com"
    assert mail.metadata["date"] == datetime(2025, 3, 4, 9, tzinfo=UTC)


def test_mail_is_filtered_by_its_date_and_sender(saved):
    mails = [
        ('"boss@example.com" <Ada@example.com>', "3 Feb 2020 09:00 -0000"),
        ("ben@example.com (Ben)", "Tue, 4 Mar 2025 09:00:00 +0100"),
        ("nobody", "soon"),
    ]
    box = "".join(f"{ENVELOPE}From: {who}\nDate: {when}\n\nRent\n\n" for who, when in mails)
    retriever = indexed(saved("a.mbox", box))
    assert list(retriever.ids({"sender": "ada@example.com"})) == ["a.mbox#1"]
    assert list(retriever.ids({"date": {"$gte": date(2024, 1, 1)}})) == ["a.mbox#2"]


FACT = "The boiler inspection is on 9 April,\nand the cellar must be cleared."
QUOTES = {
    "below": lambda own, old: f"{own}\n\nOn Monday, Ada wrote:\n{indent(old, '> ', bool)}",
    "above": lambda own, old: f"On Monday, Ada wrote:\n{indent(old, '> ', bool)}\n\n{own}",
    "outlook": lambda own, old: f"{own}\n\n-----Original-----\nFrom: Ada\nSent: Monday\n\n{old}",
}


@pytest.mark.parametrize("query", ["boiler inspection", "boiler ladder"])
@pytest.mark.parametrize("style", QUOTES)
def test_a_context_has_quoted_text_once_and_every_reply(saved, style, query):
    replies = ["Thanks.", "No, it was moved.", "I will bring the long ladder along."]
    bodies = accumulate(replies, lambda old, own: QUOTES[style](own, old), initial=FACT)
    box = "".join(f"{ENVELOPE}From: {n}@x.org\n\n{body}\n\n" for n, body in enumerate(bodies))
    text = indexed(saved("a.mbox", box)).context(query).text
    assert text.count("9 April") == 1
    assert all(reply in text for reply in replies)


def test_two_senders_who_write_the_same_are_both_in_a_context(saved):
    box = "".join(f"{ENVELOPE}From: {name}@x.org\n\n{FACT}\n\n" for name in ("ada", "ben"))
    assert indexed(saved("a.mbox", box)).context("boiler").text.count("9 April") == 2


def test_a_saved_web_page_is_its_page(saved):
    page = EmailMessage()
    page["From"] = "<Saved by a browser>"
    page.set_content("<h1>Fees</h1><p>40 €</p>", subtype="html", cte="quoted-printable")
    page.add_related(b"GIF89a", "image", "gif")
    [document] = saved("a.mht", page.as_bytes())
    assert (document.title, document.text) == ("Fees", "# Fees\n\n40 €")


def test_any_end_tag_of_a_heading_ends_it(saved):
    [page] = saved("a.html", "<h2>Fees <i>due</i></h1><ul><li>Ten<li>Five</ul><H3>Hours</h4>Nine")
    assert page.text == "## Fees due\n\n- Ten\n- Five\n\n### Hours\n\nNine"


@pytest.mark.parametrize("item", ["<li>{}", "<dt>{}"])
def test_a_long_list_of_links_ranks_below_what_it_leads_to(saved, item):
    topics = ["kiln vent", *(f"part {letter}" for letter in "abcdefghij")]
    entries = "".join(
        item.format(f"<a href='{n}.html'>{each}</a>") for n, each in enumerate(topics)
    )
    tag = "ul" if "li" in item else "dl"
    pages = saved("all.html", f"<h1>Overview</h1><{tag}>{entries}</{tag}>")
    pages += saved("2.html", "<h1>Airing</h1><p>Open the vent when the kiln is below 200 degrees.")
    pages += [{"title": "Glaze", "text": f"Number {n} is blue."} for n in range(20)]
    assert [hit.id for hit in indexed(pages).search("kiln vent")] == ["2.html", "all.html"]


def test_a_header_of_two_rows_names_each_column_in_full(saved):
    head = "<tr><th rowspan=2>Plan<th colspan=2>Net<br>price<tr><th>month<th>m<sup>2</sup>"
    [page] = saved("a.html", f"<table>{head}<tr><th>A<td>5<td>50</table>")
    assert page.text.splitlines()[::2] == [
        "| Plan | Net price month | Net price m^2 |",
        "| A | 5 | 50 |",
    ]


def test_mail_that_says_latin_1_has_the_characters_of_windows(saved):
    mail = "Subject: Fee\nContent-Type: text/plain; charset=ISO-8859-1\n\n“Only” 5 €"
    assert saved("a.eml", mail.encode("cp1252"))[0].text.endswith("“Only” 5 €")
