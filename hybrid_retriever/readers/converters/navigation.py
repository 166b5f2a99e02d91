"""Finds what in a web page only leads to other places."""

import re
from urllib.parse import quote

from lxml.etree import XPath
from lxml.html import HtmlElement

HEADINGS = ("h1", "h2", "h3", "h4", "h5", "h6")
BLOCKS = ("div", "p", "ul", "ol", "table", "aside", "header", "footer")
NAVIGATION_PATHS = [
    "//nav",
    "//*[@role='navigation' or @role='search' or @role='doc-toc']",
    "//a[starts-with(@href, '#') and starts-with(normalize-space(), 'Skip to')]",
    # Next, previous and up.
    "//p[a[@accesskey='n' or @accesskey='p' or @accesskey='u']][string-length() < 300]",
]
# As DocBook, Sphinx and MediaWiki name theirs.
NAVIGATION_CLASS = re.compile(
    r"(^| )(navheader|navfooter|headerlink|sphinxsidebar|mw-editsection|mw-cite-backlink"
    r"|mw-jump-link)( |$)"
)
POSSIBLE_NAVIGATION_CLASS = re.compile(
    r"nav|menu|breadcrumb|sidebar|footer|header|banner|pagina|pager|portlet|\btoc|quickview"
)
# Three words, a sentence or an amount, unlike a label such as "Quick links".
STATEMENT = re.compile(r"\w\W+\w+\W+\w|\w[.。]|[$€£¥%]")
TEXT_OUTSIDE_LINKS = XPath(".//text()[normalize-space()][not(ancestor::a)]", smart_strings=False)
PERMALINK = re.compile(r"[\s#¶§🔗\u200b]*")
LINK_SHARE = 0.7  # of the letters of what counts as mostly links
EXTERNAL_LINK = re.compile(r"\w+:|//")
FEWEST_ENTRIES = 10  # a shorter list of links is a "See also", and a part of the text


def class_and_id(element: HtmlElement) -> str:
    return f"{element.get('class', '')} {element.get('id', '')}".lower()


def remove_navigation(page: HtmlElement) -> None:
    """A name such as "sidebar" is not enough: the element must also be mostly links."""
    _clear([element for path in NAVIGATION_PATHS for element in page.xpath(path)])
    found = []
    for element in page.iter("a", "span", *BLOCKS):
        name = f"{element.tag} {class_and_id(element)}"
        if NAVIGATION_CLASS.search(name):
            found.append(element)
        elif element.tag in BLOCKS and POSSIBLE_NAVIGATION_CLASS.search(name):
            found += _without_statements(element) if _is_mostly_links(element) else []
    found += [each for each in page.iter("ul", "ol") if _is_mostly_links(each, within_page=True)]
    for heading in page.iter(*HEADINGS):
        found += [each for each in heading.iter("a") if _is_permalink(each)]
    _clear(found)


def _clear(elements: list[HtmlElement]) -> None:
    for element in elements:
        if not list(element.iter("body", "main", "article", "h1")):  # or it was never closed
            element.clear(keep_tail=True)
            element.tag = "span"


def _without_statements(element: HtmlElement) -> list[HtmlElement]:
    """The parts that hold only links and labels. A footer of links may also state a fact."""
    texts = filter(STATEMENT.search, TEXT_OUTSIDE_LINKS(element))
    if not any(texts):
        return [element]
    is_sentence = STATEMENT.search(" ".join(element.xpath("text()")))
    parts = (each for each in element if each.tag in BLOCKS or not is_sentence)
    return [inner for part in parts for inner in _without_statements(part)]


def mark_contents(page: HtmlElement) -> None:
    """A long list of links within the site stays a list of links, and so ranks as contents."""
    entries: set[HtmlElement] = set()
    for each in page.iter("ul", "ol", "dl"):
        links = list(filter(_is_local, each.iter("a")))
        if len(links) >= FEWEST_ENTRIES and _links_dominate(links, each):
            entries.update(links)
    for link in entries:
        link.text = f"[{(link.text or '').lstrip()}"
        link.tail = f"]({quote(link.get('href'), safe='/#?=&%')}){link.tail or ''}"


def _is_local(link: HtmlElement) -> bool:
    return bool(link.get("href")) and not EXTERNAL_LINK.match(link.get("href"))


def _links_dominate(links: list[HtmlElement], element: HtmlElement) -> bool:
    return sum(map(_letters, links)) > LINK_SHARE * _letters(element)


def _is_mostly_links(element: HtmlElement, within_page: bool = False) -> bool:
    start = "#" if within_page else ""
    links = [
        link
        for link in element.iter("a")
        if (target := link.get("href")) and target.startswith(start)
        if not target.startswith(("mailto:", "tel:"))
    ]
    if len(links) < 2 or any(link.getparent().tag in HEADINGS for link in links):
        return False
    return _links_dominate(links, element)


def _is_permalink(link: HtmlElement) -> bool:
    return (
        link.get("href", "").startswith("#")
        and link.get("id") is None
        and bool(PERMALINK.fullmatch(link.text_content()))
    )


def _letters(element: HtmlElement) -> int:
    return sum(map(len, element.text_content().split()))
