"""Finds what in a web page only leads to other places."""

import re
from urllib.parse import quote

from lxml.html import HtmlElement

HEADINGS = ("h1", "h2", "h3", "h4", "h5", "h6")
BLOCKS = ("div", "p", "ul", "ol", "table", "aside", "header", "footer")
DECLARED = [
    "//nav",
    "//body/footer",
    "//*[@role='navigation' or @role='search' or @role='doc-toc']",
    "//a[starts-with(@href, '#') and starts-with(normalize-space(), 'Skip to')]",
    # Next, previous and up.
    "//p[a[@accesskey='n' or @accesskey='p' or @accesskey='u']][string-length() < 300]",
]
# As DocBook, Sphinx and MediaWiki name theirs.
KNOWN = re.compile(
    r"(^| )(navheader|navfooter|headerlink|sphinxsidebar|mw-editsection|mw-cite-backlink"
    r"|mw-jump-link)( |$)"
)
SUSPECT = re.compile(
    r"nav|menu|breadcrumb|sidebar|footer|header|banner|pagina|pager|portlet|\btoc|quickview"
)
PERMALINK = re.compile(r"[\s#¶§🔗\u200b]*")
MOSTLY = 0.7
ELSEWHERE = re.compile(r"\w+:|//")  # than on the page's own site
FEWEST_ENTRIES = 10  # a shorter list of links is a "See also", and a part of the text


def names(element: HtmlElement) -> str:
    return f"{element.get('class', '')} {element.get('id', '')}".lower()


def remove_navigation(page: HtmlElement) -> None:
    """A name such as "sidebar" is not enough: the element must also be mostly links."""
    found = [element for path in DECLARED for element in page.xpath(path)]
    for element in page.iter("a", "span", *BLOCKS):
        name = f"{element.tag} {names(element)}"
        is_suspect = element.tag in BLOCKS and SUSPECT.search(name)
        if KNOWN.search(name) or (is_suspect and _is_links(element)):
            found.append(element)
    found += [each for each in page.iter("ul", "ol") if _is_links(each, within_page=True)]
    for heading in page.iter(*HEADINGS):
        found += [each for each in heading.iter("a") if _is_permalink(each)]
    for element in found:
        if not list(element.iter("body", "main", "article", "h1")):  # or it was never closed
            element.clear(keep_tail=True)
            element.tag = "span"


def mark_contents(page: HtmlElement) -> None:
    """A long list of links within the site stays a list of links, and so ranks as contents."""
    entries: set[HtmlElement] = set()
    for each in page.iter("ul", "ol", "dl"):
        links = list(filter(_is_local, each.iter("a")))
        if len(links) >= FEWEST_ENTRIES and _are_most(links, each):
            entries.update(links)
    for link in entries:
        link.text = f"[{(link.text or '').lstrip()}"
        link.tail = f"]({quote(link.get('href'), safe='/#?=&%')}){link.tail or ''}"


def _is_local(link: HtmlElement) -> bool:
    return bool(link.get("href")) and not ELSEWHERE.match(link.get("href"))


def _are_most(links: list[HtmlElement], element: HtmlElement) -> bool:
    return sum(map(_letters, links)) > MOSTLY * _letters(element)


def _is_links(element: HtmlElement, within_page: bool = False) -> bool:
    start = "#" if within_page else ""
    links = [
        link
        for link in element.iter("a")
        if (target := link.get("href")) and target.startswith(start)
        if not target.startswith(("mailto:", "tel:"))
    ]
    if len(links) < 2 or any(link.getparent().tag in HEADINGS for link in links):
        return False
    return _are_most(links, element)


def _is_permalink(link: HtmlElement) -> bool:
    return (
        link.get("href", "").startswith("#")
        and link.get("id") is None
        and bool(PERMALINK.fullmatch(link.text_content()))
    )


def _letters(element: HtmlElement) -> int:
    return sum(map(len, element.text_content().split()))
