"""The page at /, in Chromium."""

import shutil

import pytest
from conftest import WordEncoder
from test_service import ACME, TOKENS, running

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")

MARKUP = '<img src="x" onerror="document.title=1"><script>document.title=1</script>'
LONG = "😀 Filler that goes on.\n\n" * 700 + f"😀 {MARKUP} The valve leaks.\n[9] No source."


def test_a_question_is_asked_and_its_citation_opened():
    with running(WordEncoder(), TOKENS) as service, playwright.sync_playwright() as driver:
        document = {"id": MARKUP, "title": MARKUP, "text": LONG}
        service.retriever.add({**document, "metadata": {"tenant": "acme", "year": 2024}})
        page = driver.chromium.launch(executable_path=CHROMIUM).new_page()
        address, requests, errors = f"http://127.0.0.1:{service.port}/", [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(address)

        def ask(status, **fields):
            for label, value in fields.items():
                page.get_by_label(label).fill(value)
            page.get_by_role("button", name="Search").click()
            playwright.expect(page.get_by_role("status")).to_contain_text(status)

        ask("needs a valid token", question="reset")
        ask("hits.", token=ACME)
        assert "router" in page.inner_text("main") and "vault" not in page.inner_text("main")
        ask("Write a filter as", filter="year")
        ask('No document has the key "merger"', filter='{"merger": 1}')
        ask('Searched "valve" for "vallve"', question="vallve leak", filter="year=2024")

        best = page.locator("#hits li").first
        assert best.locator("mark").all_inner_texts() == ["valve", "leaks"]
        assert best.locator(".rank").first.inner_text() == "sparse #1"
        filter = {"tenant": "acme", "year": 2024}
        assert (
            page.text_content("#viewer")
            == service.retriever.context("vallve leak", filter=filter).text
        )
        page.locator("#viewer button").first.click()
        playwright.expect(page.locator("#viewer mark").first).to_be_in_viewport()
        assert page.locator("#viewer mark").all_inner_texts() == ["valve", "leaks"]
        assert page.text_content("#viewer") == LONG

        service.retriever.add({**document, "text": "Mended.", "metadata": {"tenant": "acme"}})
        best.get_by_role("button").click()
        playwright.expect(page.get_by_role("status")).to_contain_text("has changed")
        assert (page.title(), page.locator("main img").count(), errors) == (
            "hybrid-retriever",
            0,
            [],
        )
        assert {url.removeprefix(address) for url in requests} == {"", "search", "context", "get"}
