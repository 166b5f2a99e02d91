"""Servers that differ from OpenAI's: their limits, refusals, addresses and waits."""

import json
import random
import threading
from types import SimpleNamespace

import pytest
from conftest import WordEncoder
from embeddings_server import EmbeddingsServer, error

from hybrid_retriever import Document, HybridRetriever, evaluate
from hybrid_retriever.cli.app import run
from hybrid_retriever.errors import EndpointDown, InputError, ModelError, PassagesRefused
from hybrid_retriever.models import encoders, endpoint
from hybrid_retriever.models.base import PROBE
from hybrid_retriever.sync import sync

MODEL = "openai:words"
TEXTS = [f"note {number} about topic{number % 7} and item{number}" for number in range(300)]
ODD = Document("The zeppelin ledger.", "odd")


@pytest.fixture(autouse=True)
def server(monkeypatch):
    server = EmbeddingsServer()
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-test")
    yield server
    server.stop()


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The seconds that the client would have slept."""
    pauses = []
    monkeypatch.setattr(endpoint, "time", SimpleNamespace(sleep=pauses.append))
    return pauses


def built(documents=TEXTS[:20], path=None, **options):
    retriever = HybridRetriever(path, **{"model": MODEL, "language": "english"} | options)
    retriever.add(documents)
    return retriever


def assert_embedded(retriever, texts):
    """Each has its own vector, and not a neighbour's."""
    vectors = built([], model=WordEncoder()).embed(texts)
    for text, vector in zip(texts, vectors, strict=True):
        [hit] = retriever.search(text, 1, mode="dense", embedding=vector)
        assert hit.legs["dense"].score == pytest.approx(1, abs=1e-4)


def refuse_zeppelins(server, status=400):
    server.fault = lambda inputs: "zeppelin" in str(inputs) and error(status, "unsupported")


@pytest.mark.parametrize(("most", "status"), [(10, 400), (16, 413), (4, 500), (1, 422)])
def test_a_limit_on_inputs_is_learnt(server, most, status):
    server.fault = lambda inputs: len(inputs) > most and error(status)
    retriever = built(TEXTS[:31])
    server.requests.clear()
    retriever.add(TEXTS[:100])
    assert most / 2 < max(map(len, server.requests)) <= most
    assert sorted(server.billed) == sorted(TEXTS[:100])
    assert_embedded(retriever, TEXTS[:100])
    assert built().search("item3")[0].text == TEXTS[3]


@pytest.mark.parametrize("status", [400, 500])
def test_a_small_window_is_learnt_and_no_part_of_a_passage_is_lost(server, status):
    server.fault = lambda inputs: max(len(t.split()) for t in inputs) > 60 and error(status)
    texts = [f"first{n} " + "the old mill is shut " * 25 + f"last{n} " * 9 for n in range(40)]
    retriever = built(texts[:31], passage_tokens=400, document_prompt="text: ")
    assert len(server.requests) < 100
    server.requests.clear()
    assert not retriever.add(texts).refused
    assert max(len(text.split()) for inputs in server.requests for text in inputs) <= 60
    assert all(text.startswith("text: ") for text in server.billed)
    assert all(f"last{n}" in str(server.billed) for n in range(40))
    assert retriever.search(texts[35], 1, mode="dense")[0].text == texts[35]


def test_a_bad_text_teaches_no_limit(server):
    unlucky = "the old mill is shut " * 25 + "now"  # as when a model gives NaN for it alone
    server.fault = lambda inputs: (unlucky in inputs or ODD.text in inputs) and error(500)
    retriever = built([])
    assert list(retriever.add([ODD, unlucky, *TEXTS[:29]]).refused) == ["odd"]
    server.requests.clear()
    retriever.add([unlucky + " too", *TEXTS[29:59]])
    assert list(map(len, server.requests)) == [32]


@pytest.mark.parametrize("status", [400, 403, 413, 424, 500, "NaN"])
def test_add_stores_a_refused_passage_for_keywords_and_names_it(server, status, caplog, pauses):
    def give_nulls(request, reply):
        for item in reply["data"]:
            if "zeppelin" in request["input"][item["index"]]:
                item["embedding"] = [None] * 32

    if status == "NaN":
        server.edit = give_nulls
    else:
        refuse_zeppelins(server, status)
    retriever = built([])
    result = retriever.add([*TEXTS[:50], ODD])
    assert (result.added, list(result.refused), retriever.pending()) == (51, ["odd"], 0)
    assert "'odd'" in caplog.text
    assert len(server.requests) < 35 and not pauses
    assert status == "NaN" or sorted(server.billed) == sorted(TEXTS[:50])
    assert retriever.search("ledger", diversity=0.5)[0].id == "odd"
    assert_embedded(retriever, TEXTS[:50])


@pytest.mark.parametrize("others", [0, 300])
def test_catch_up_names_refused_documents_once_and_nothing_stays_blocked(server, others, tmp_path):
    refuse_zeppelins(server)
    long = Document("Crates hold rope. " * 200 + "A zeppelin. " + "Lamps hang aft. " * 200, "long")
    retriever = built([], tmp_path)
    retriever.add([*TEXTS[:others], ODD], wait=False)
    retriever.add([Document(ODD.text, "twin"), Document(ODD.text, "gone"), long], wait=False)
    retriever.delete("gone")
    assert retriever.search("ledger", diversity=0.5)
    with pytest.raises(PassagesRefused, match=r"'long', 'odd', 'twin'.*unsupported") as raised:
        retriever.catch_up()
    assert raised.value.documents.keys() == {"long", "odd", "twin"}
    server.requests.clear()
    reopened = HybridRetriever(tmp_path)
    assert (reopened.pending(), reopened.catch_up(), server.requests) == (0, 0, [])
    assert (len(reopened), HybridRetriever.check(tmp_path)) == (others + 3, [])
    assert reopened.search("Lamps hang aft.", mode="dense")[0].id == "long"
    assert evaluate(reopened, ["ledger"], ["odd"]).means["sparse"]["ndcg"] == 1
    server.fail_next()
    server.billed.clear()
    reopened.reindex()  # which asks only for what has no vector
    assert server.billed and all("zeppelin" in text for text in server.billed)
    assert reopened.search(ODD.text, mode="dense")[0].id == "odd"


def test_adding_a_pending_document_again_names_it(server):
    refuse_zeppelins(server)
    retriever = built([])
    retriever.add(ODD, wait=False)
    assert (list(retriever.add(ODD).refused), retriever.pending()) == (["odd"], 0)


def test_sync_and_the_command_name_the_file(server, tmp_path, capsys):
    refuse_zeppelins(server, 500)
    (folder := tmp_path / "in").mkdir()
    (folder / "rows.csv").write_text(f"id,text\n1,{TEXTS[1]}\n2,{ODD.text}\n")
    retriever = built([])
    [(name, cause)] = sync(retriever, folder).failed.items()
    assert (name, "'2'" in cause, sync(retriever).failed) == ("in/rows.csv", True, {})
    command = ["index", str(folder), "--index", str(tmp_path / "kb"), "--model", MODEL, "--json"]
    assert run(command) == 1
    assert list(json.loads(capsys.readouterr().out)["failed"]) == ["in/rows.csv"]
    assert run(command) == 0


@pytest.mark.parametrize("status", [400, 401, 403, 404, 429, 500, 503])
@pytest.mark.parametrize("answers", [0, 3])
def test_a_bad_key_or_an_outage_blames_no_passage_and_causes_no_storm(server, status, answers):
    retriever = built()
    retriever.add(TEXTS, wait=False)
    server.requests.clear()
    server.fault = lambda inputs: len(server.requests) > answers and error(status)
    with pytest.raises(ModelError, match=f"status {status}") as raised:
        retriever.catch_up()
    assert isinstance(raised.value, EndpointDown) == (status >= 429)
    assert retriever.pending() == 280
    rounds = 1 + answers if status == 429 else 1  # each answer to another renews a quota's retries
    assert len(server.requests) <= answers + rounds * 8 * 8
    assert all(len(each) in (1, 2, 32) for each in server.requests)  # none was split
    server.fail_next()
    assert retriever.catch_up() == 280


def test_a_gateway_that_answers_only_from_its_cache_is_an_outage(server):
    retriever = built()
    server.fault = lambda inputs: inputs != [PROBE] and error(500)
    with pytest.raises(EndpointDown):
        retriever.add(TEXTS)


def test_errors_by_chance_blame_no_passage(server):
    chance = random.Random(0)
    server.fault = lambda inputs: chance.random() < 0.25 and error(500)
    retriever = built([])
    for first in range(0, 120, 30):  # one request at a time, so that the seed decides
        assert not retriever.add(TEXTS[first : first + 30]).refused
    assert_embedded(retriever, TEXTS[:120])


def test_a_refused_query_falls_back_alone(server):
    retriever = built()
    refuse_zeppelins(server)
    with pytest.raises(ModelError, match="unsupported"):
        retriever.search("zeppelin item3")
    assert retriever.search("zeppelin item3", keyword_fallback=True)[0].fell_back
    assert not retriever.search("item3", keyword_fallback=True)[0].fell_back


@pytest.mark.parametrize("left_out", [range(1), range(99)])
def test_a_reply_may_leave_out_numbers(server, left_out):
    def edit(request, reply):
        if len(left_out) > 1:
            reply["data"].sort(key=lambda item: item["index"])
        for item in reply["data"]:
            if item["index"] in left_out:
                del item["index"]

    server.edit = edit
    assert_embedded(built(), TEXTS[:20])


@pytest.mark.parametrize("wanted", ["float", None])
def test_an_encoding_that_the_server_takes_is_found_once(server, wanted):
    server.edit = lambda request, reply: request.get("encoding_format") != wanted and error(422)
    retriever = built()
    server.requests.clear()
    assert retriever.search("item3")[0].text == TEXTS[3]
    assert len(server.requests) == 1


@pytest.mark.parametrize("path", ["", "/", "/embeddings"])
def test_an_address_keeps_its_query(server, path, monkeypatch):
    built()
    assert "api-key" not in server.last_headers
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}{path}?api-version=2024-10-21")
    built()
    assert server.last_path == "/v1/embeddings?api-version=2024-10-21"
    assert server.last_headers["api-key"] == "sk-test"


def test_request_fields_are_sent_and_remembered(server, tmp_path):
    sent = []

    def by_fields(request, reply):
        sent.append((request["input"][0], request["input_type"]))
        for item in reply["data"]:
            item["embedding"] = item["embedding"][: request["dimensions"]]
            item["embedding"][0] += 9 * (request["input_type"] == "query")

    server.has_base64, server.edit = False, by_fields
    (tmp_path / "note.txt").write_text("oak desk")
    flags = "--request-field dimensions=16 --request-field input_type=passage"
    flags += f" --query-field input_type=query --model {MODEL} --index {tmp_path / 'kb'}"
    assert run(["index", str(tmp_path / "note.txt"), *flags.split()]) == 0
    assert sent[-1][1] == "passage"
    retriever = HybridRetriever(tmp_path / "kb", query_fields={"input_type": "query"})
    assert retriever.search("desk") and sent[-1] == ("desk", "query")
    assert retriever.info()["dimension"] == 16
    with pytest.raises(InputError, match=r"reindex\(request_fields="):
        HybridRetriever(tmp_path / "kb", request_fields={"dimensions": 8})
    retriever.reindex(request_fields={"dimensions": 8, "input_type": "passage"})
    assert retriever.search("desk") and retriever.info()["dimension"] == 8
    retriever.reindex(model=WordEncoder())
    assert retriever.info()["request_fields"] is None


@pytest.mark.parametrize(
    "options",
    [
        {"request_fields": "dimensions=8"},
        {"request_fields": {"input": "other"}},
        {"query_fields": {"task": object()}},
        {"query_fields": {"task": "query"}, "model": None},
        {"query_fields": {"task": "query"}, "model": "fast"},
    ],
)
def test_bad_request_fields_are_refused(options):
    with pytest.raises(InputError, match="_fields"):
        built(**options)


def test_a_write_outlasts_a_quota_by_the_minute_and_a_search_does_not_wait(server, pauses):
    retriever = built()
    server.fault = lambda inputs: sum(pauses) < 61 and (429, {}, {"error": "quota"})
    with pytest.raises(EndpointDown):
        retriever.search("item3")
    assert sum(pauses) < 1
    assert retriever.add(TEXTS[:40]).added == 20


def test_a_search_waits_for_a_model_that_is_loading_but_not_in_an_outage(server, pauses):
    retriever = built()
    server.fault = lambda inputs: (503, {}, {"error": {"message": "Service Unavailable"}})
    with pytest.raises(EndpointDown):
        retriever.search("item3")
    assert sum(pauses) < 1
    server.fault = lambda inputs: sum(pauses) < 40 and (503, {}, {"error": "Loading model"})
    assert retriever.search("item3")[0].text == TEXTS[3]


def test_a_search_that_falls_back_lets_its_request_finish(server, monkeypatch):
    retriever, is_loaded, has_ended = built(), threading.Event(), threading.Event()
    monkeypatch.setattr(encoders, "FALLBACK_SECONDS", 0.05)
    monkeypatch.setattr(encoders.Embedder, "check", lambda *given: has_ended.set())
    server.fault = lambda inputs: not is_loaded.wait(20)
    assert retriever.search("item3", keyword_fallback=True)[0].fell_back
    is_loaded.set()
    assert has_ended.wait(20)
