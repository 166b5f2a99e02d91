"""Small documents for the tests of the formats: stored ones, and ways to write more."""

import io
import zipfile
from pathlib import Path

from hybrid_retriever import HybridRetriever
from hybrid_retriever.readers import read

SAMPLES = Path(__file__).parent / "fixtures" / "documents"
WORD = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'
RELATIONS = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
SLIDE = (
    'xmlns:a="http://schemas.openxmlformats.org/drawingml/2006/main" '
    f'xmlns:p="http://schemas.openxmlformats.org/presentationml/2006/main" xmlns:r="{RELATIONS}"'
)


def sample(name):
    [document] = read(SAMPLES / name)
    return document


def indexed(documents):
    retriever = HybridRetriever(model=None)
    retriever.add(documents)
    return retriever


def line(text, x=50, y=700, size=12, bold=False):
    return f"BT/{'B' if bold else 'F'} {size} Tf {x} {y} Td({text})Tj ET "


def lines(*texts, x=50, y=700):
    return "".join(line(text, x, y - 14 * number) for number, text in enumerate(texts))


def pdf(*pages, trailer="", annotations=()):
    """The smallest PDF with these contents on its pages. Readers rebuild the missing offsets."""
    kids = " ".join(f"{100 + 2 * number} 0 R" for number in range(len(pages)))
    fields = " ".join(f"{10 + number} 0 R" for number in range(len(annotations)))
    picture = "/Subtype/Image/Width 1/Height 1/BitsPerComponent 8/ColorSpace/DeviceGray/Length 1"
    objects = {
        1: f"<</Type/Catalog/Pages 2 0 R/AcroForm<</Fields[{fields}]>>>>",
        2: f"<</Type/Pages/Kids[{kids}]/Count {len(pages)}>>",
        3: "<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>",
        4: "<</Title(Field manual)>>",
        5: f"<</Filter/Standard/V 1/R 2/P -4/O({'o' * 32})/U({'u' * 32})>>",
        6: "<</Type/Font/Subtype/Type1/BaseFont/Helvetica-Bold>>",
        7: f"<<{picture}>>stream\nx\nendstream",
        **{10 + number: f"<<{each}>>" for number, each in enumerate(annotations)},
    }
    for number, content in enumerate(pages):
        objects[100 + 2 * number] = (
            f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 600 800]/Contents {101 + 2 * number} 0 R"
            f"/Resources<</Font<</F 3 0 R/B 6 0 R>>/XObject<</Scan 7 0 R>>>>/Annots[{fields}]>>"
        )
        objects[101 + 2 * number] = f"<</Length {len(content)}>>stream\n{content}\nendstream"
    body = "".join(f"{number} 0 obj\n{content}\nendobj\n" for number, content in objects.items())
    return f"%PDF-1.4\n{body}trailer<</Root 1 0 R/Info 4 0 R{trailer}>>\n%%EOF".encode()


def zipped(parts):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return stream.getvalue()


def relations(**targets):
    links = (
        f'<Relationship Id="{kind}" Type="{RELATIONS}/{kind}" Target="{target}"/>'
        for kind, target in targets.items()
    )
    namespace = "http://schemas.openxmlformats.org/package/2006/relationships"
    return f'<Relationships xmlns="{namespace}">{"".join(links)}</Relationships>'


def docx(body, **parts):
    links = relations(**{name: f"{name}.xml" for name in parts})
    return zipped(
        {
            "word/document.xml": f"<w:document {WORD}><w:body>{body}</w:body></w:document>",
            "word/_rels/document.xml.rels": links,
            **{f"word/{n}.xml": f"<w:{n} {WORD}>{xml}</w:{n}>" for n, xml in parts.items()},
        }
    )


def xlsx(*rows):
    """With one sheet, Data. Each row is its cells with commas between them."""
    main = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
    cell = '<c r="{}{}" t="inlineStr"><is><t>{}</t></is></c>'.format
    data = ""
    for number, row in enumerate(rows, 1):
        texts = zip("ABCDEFGH", row.split(","), strict=False)
        cells = "".join(cell(column, number, text) for column, text in texts if text)
        data += f'<row r="{number}">{cells}</row>'
    sheet = f'<sheet xmlns:r="{RELATIONS}" name="Data" sheetId="1" r:id="worksheet"/>'
    return zipped(
        {
            "_rels/.rels": relations(officeDocument="xl/workbook.xml"),
            "xl/workbook.xml": f"<workbook {main}><sheets>{sheet}</sheets></workbook>",
            "xl/_rels/workbook.xml.rels": relations(worksheet="sheet.xml"),
            "xl/sheet.xml": f"<worksheet {main}><sheetData>{data}</sheetData></worksheet>",
        }
    )


def rtf(body):
    """Font 1 is Symbol."""
    fonts = r"{\f0\froman Times;}{\f1\fcharset2{\*\panose 0505}Symbol;}"
    return r"{\rtf1\ansi\deff0{\fonttbl" + fonts + "}" + body + "}"


def odt(body, styles="", footer="", kind="text"):
    names = {"fo": "xsl-fo-compatible", "svg": "svg-compatible", "draw": "drawing"}
    spaces = " ".join(
        f'xmlns:{prefix}="urn:oasis:names:tc:opendocument:xmlns:{names.get(prefix, prefix)}:1.0"'
        for prefix in ("office", "text", "style", *names)
    )
    footer = f"<style:footer><text:p>{footer}</text:p></style:footer>"
    footer = f"<style:master-page>{footer}</style:master-page>"
    styles = f"<office:styles>{styles}</office:styles>"
    return zipped(
        {
            "mimetype": f"application/vnd.oasis.opendocument.{kind}",
            "content.xml": f"<office:document-content {spaces}><office:body><office:{kind}>{body}"
            f"</office:{kind}></office:body></office:document-content>",
            "styles.xml": f"<office:document-styles {spaces}>{styles}"
            f"<office:master-styles>{footer}</office:master-styles></office:document-styles>",
        }
    )


def text_box(text, x=1, y=1):
    """On a slide, at so many inches."""
    place = f'<a:off x="{x * 914400}" y="{y * 914400}"/><a:ext cx="2700000" cy="600000"/>'
    return (
        '<p:sp><p:nvSpPr><p:cNvPr id="2" name="Box"/><p:nvPr/></p:nvSpPr>'
        f"<p:spPr><a:xfrm>{place}</a:xfrm></p:spPr>"
        f"<p:txBody><a:p><a:r><a:t>{text}</a:t></a:r></a:p></p:txBody></p:sp>"
    )


def pptx(*slides, hidden=(), **parts):
    """Each slide is its shapes. The first slide links to the `parts`."""
    numbers = range(1, len(slides) + 1)
    ids = "".join(f'<p:sldId id="{255 + n}" r:id="s{n}"/>' for n in numbers)
    links = "".join(
        f'<Relationship Id="s{n}" Type="{RELATIONS}/slide" Target="{n}.xml"/>' for n in numbers
    )
    return zipped(
        {
            "_rels/.rels": relations(officeDocument="ppt/presentation.xml"),
            "ppt/presentation.xml": f"<p:presentation {SLIDE}><p:sldIdLst>{ids}</p:sldIdLst>"
            "</p:presentation>",
            "ppt/_rels/presentation.xml.rels": relations().replace("></", f">{links}</"),
            "ppt/_rels/1.xml.rels": relations(**{name: f"{name}.xml" for name in parts}),
            **{f"ppt/{n}.xml": f"<p:{n} {SLIDE}>{xml}</p:{n}>" for n, xml in parts.items()},
            **{
                f"ppt/{n}.xml": f'<p:sld {SLIDE} show="{int(n not in hidden)}"><p:cSld>'
                f"<p:spTree>{shapes}</p:spTree></p:cSld></p:sld>"
                for n, shapes in enumerate(slides, 1)
            },
        }
    )
