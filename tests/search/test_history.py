"""A chat's earlier turns, through every interface that takes them."""

import json
from collections import deque
from types import SimpleNamespace

import pytest
from conftest import WordEncoder
from test_calls import client_of

from hybrid_retriever import Document, HybridRetriever, cli, evaluate
from hybrid_retriever.errors import EndpointDown, InputError
from hybrid_retriever.evaluation import FollowUp, read_labels, read_queries
from hybrid_retriever.models import encoders
from hybrid_retriever.search.history import MOST_TURNS, TURN_CHARACTERS, read_history

PAGES = {
    "card": "A credit card has a spending limit. To raise the limit, send us your latest payslip.",
    "loan": "A car loan has a fixed monthly payment. To raise the payment, call the loans desk.",
    "pension": "A pension takes a monthly contribution. To raise it, ask your employer.",
    "cheque": "A cheque clears in three working days, and a foreign cheque in ten.",
    "branch": "Branches open from nine to five, and close on public holidays.",
    "fraud": "Report a stolen wallet at once, on the fraud hotline.",
}
OPENERS = {"card": "Tell me about my credit card's limit", "loan": "I have a car loan"}
FOLLOW_UP, NEW_SUBJECT = "how do I raise it?", "when does a foreign cheque clear?"
CHAT = [
    {"role": "user", "content": OPENERS["loan"]},
    {"role": "assistant", "content": "It has a fixed monthly payment."},
]


def built(path=None, **options):
    retriever = HybridRetriever(path, language="english", **options)
    retriever.add(Document(text, id, metadata={"tenant": "acme"}) for id, text in PAGES.items())
    return retriever


class Recorder(WordEncoder):
    def __init__(self):
        super().__init__()
        self.batches, self.is_down = [], False

    def encode_queries(self, texts):
        if self.is_down:
            raise EndpointDown("no answer")
        self.batches.append(list(texts))
        return super().encode_queries(texts)


@pytest.fixture(scope="module")
def bank(minilm):
    return built(model=minilm)


@pytest.mark.parametrize("mode", ["hybrid", "sparse"])
@pytest.mark.parametrize("subject", OPENERS)
def test_history_supplies_the_subject_and_gives_way_to_a_new_one(bank, subject, mode):
    options = {"history": [OPENERS[subject]], "mode": mode}
    assert bank.search(FOLLOW_UP, **options)[0].id == subject
    assert bank.context("and why is that?", **options).sources[0].id == subject
    assert bank.search(NEW_SUBJECT, **options)[0].id == "cheque"


def test_the_dense_leg_takes_the_history_too(bank):
    for subject, opener in OPENERS.items():
        assert bank.search("and why is that?", history=[opener], mode="dense")[0].id == subject
        assert bank.search(NEW_SUBJECT, history=[opener], mode="dense")[0].id == "cheque"


def test_the_latest_subject_leads(bank):
    for first, second in (OPENERS, reversed(OPENERS)):
        assert bank.search(FOLLOW_UP, history=[OPENERS[first], OPENERS[second]])[0].id == second


@pytest.mark.parametrize(
    "history",
    [
        deque(CHAT),
        [OPENERS["loan"], ("ai", CHAT[1]["content"])],
        [SimpleNamespace(**message) for message in CHAT],
        [*CHAT, {"role": "user", "content": f" {FOLLOW_UP}\n"}],
        [{"role": "system", "content": PAGES["card"]}, *CHAT, {"role": "tool", "content": "card"}],
        [*CHAT, FOLLOW_UP, {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]}],
        [*CHAT, {"type": "function_call_output", "output": PAGES["card"]}, " "],
        [*CHAT, {"role": "user", "content": [{"type": "tool_result", "content": PAGES["card"]}]}],
        [CHAT[0], {"role": "model", "parts": [{"text": CHAT[1]["content"]}]}],
        [
            {"role": "User", "content": [{"type": "image_url"}, {"text": OPENERS["loan"]}]},
            {"role": "assistant", "content": [{"type": "output_text", "text": CHAT[1]["content"]}]},
        ],
    ],
)
def test_every_form_of_one_chat_gives_the_same_hits(bank, history):
    expected = bank.search(FOLLOW_UP, history=iter(CHAT))
    assert bank.search(FOLLOW_UP, history=history) == expected != bank.search(FOLLOW_UP)


@pytest.mark.parametrize("history", [None, [], "", [FOLLOW_UP], [("system", "Be brief.")]])
def test_a_history_with_no_earlier_turn_changes_nothing(bank, history):
    assert bank.search(FOLLOW_UP, history=history) == bank.search(FOLLOW_UP)


@pytest.mark.parametrize(
    ("history", "message"),
    [
        (CHAT[0], "a list of turns, not dict"),
        ({"a", "b"}, "a list of turns, not set"),
        (3, "a list of turns, not int"),
        ([None], "each turn of history must be a string"),
        ([{"content": "hello"}], "each turn of history must be a string"),
        ([CHAT], "each turn of history must be a string"),
        ([{"role": "asistant", "content": "hello"}], "did you mean 'assistant'"),
        ([("my question", "its answer")], "unknown role 'my question'"),
        ([{"role": "user", "message": "hello"}], "needs a content"),
        ([{"role": "user", "content": 7}], "text or a list of parts"),
        (["\ud83d"], "lone surrogate"),
    ],
)
def test_a_malformed_history_is_refused(bank, history, message):
    with pytest.raises(InputError, match=message):
        bank.search(FOLLOW_UP, history=history)


def test_only_the_ends_of_the_latest_turns_are_read():
    turns = read_history([object(), *["start " + "word " * 10**5 + "end"] * 1000])
    assert len(turns) == MOST_TURNS + 1 and len(turns[0].content) == TURN_CHARACTERS
    assert turns[0].content.startswith("start") and turns[0].content.endswith("end")


def test_a_chat_embeds_each_turn_once_with_one_call_for_each_question():
    retriever, history = built(model=(model := Recorder())), []
    model.batches.clear()
    for number in range(6):
        retriever.scoped({"tenant": "acme"}).search(f"foreing cheque {number}", history=history)
        history += [f"foreing cheque {number}", ("assistant", f"answer {number}")]
    later = [[f"foreign cheque {n}", f"answer {n - 1}"] for n in range(1, 6)]
    assert model.batches == [["foreign cheque 0"], *later]
    retriever.search(FOLLOW_UP, history=["something new"], mode="sparse")
    assert len(model.batches) == 6


def test_the_oldest_vectors_are_forgotten(monkeypatch):
    monkeypatch.setattr(encoders, "RECENT_BYTES", 3 * 1024)
    retriever = built(model=(model := Recorder()))
    retriever.search_many(["card", "loan", "pension", "cheque"])
    retriever.search(FOLLOW_UP, history=["card", "cheque"])
    assert model.batches[-1] == [FOLLOW_UP, "card"]


def test_keywords_carry_the_history_where_no_model_can():
    down, own = built(model=(model := Recorder()), keyword_fallback=True), built(model=None)
    model.is_down = True
    [hit] = down.search(FOLLOW_UP, 1, history=CHAT)
    assert (hit.id, hit.fell_back) == ("loan", True)
    own.add(Document(text, id, embedding=[1, 1]) for id, text in PAGES.items())
    assert own.search(FOLLOW_UP, history=CHAT, embedding=[1, 0])[0].legs["sparse"].rank == 1
    assert own.search(FOLLOW_UP, history=CHAT, mode="sparse")[0].id == "loan"
    assert len(own.search(FOLLOW_UP, history=CHAT, embedding=[1, 0], mode="dense")) == len(PAGES)


def test_a_blank_question_and_an_empty_scope_find_nothing(bank):
    assert bank.search(" ", history=CHAT) == []
    assert bank.search(FOLLOW_UP, history=CHAT, filter={"tenant": "nobody"}) == []


def test_a_scope_answers_as_an_index_of_its_own(bank, minilm):
    both = built(model=minilm)
    both.add(Document(f"A car loan, number {n}.", metadata={"tenant": "bolt"}) for n in range(20))
    inside = both.scoped({"tenant": "acme"}).explain(FOLLOW_UP, "loan", history=CHAT)
    assert str(inside) == str(bank.explain(FOLLOW_UP, "loan", history=CHAT))


def test_explain_shows_what_the_history_added(bank):
    why = bank.explain(FOLLOW_UP, "loan", history=CHAT)
    assert why.rank == 1 and why.history_weight > 0.5 and "history has a weight" in str(why)
    sparse = next(each.score for each in why.lists if each.name == "sparse")
    assert sum(each.contribution for each in why.terms) + why.proximity == pytest.approx(sparse)
    assert "loan" in [each.term for each in why.terms]
    assert "loan" not in [each.term for each in bank.explain(FOLLOW_UP, "card", history=CHAT).terms]
    assert bank.explain(NEW_SUBJECT, "cheque", history=CHAT).history_weight < 0.1


def test_search_many_takes_a_history_for_each_query(bank):
    histories = [CHAT, None, [OPENERS["card"]]]
    for retriever in (bank, built(model=WordEncoder())):
        expected = [retriever.search(FOLLOW_UP, history=each) for each in histories]
        assert retriever.search_many([FOLLOW_UP] * 3, histories=histories) == expected
    with pytest.raises(InputError, match="3 histories for 1 queries"):
        bank.search_many([FOLLOW_UP], histories=histories)
    with pytest.raises(InputError, match="give histories="):
        bank.search_many([FOLLOW_UP], history=CHAT)


def test_a_reranker_reads_the_history_and_each_phrasing(bank):
    def has_loan(query, texts):
        return [float("loan" in query and "loan" in text) for text in texts]

    def kept(query, **options):
        return [h.id for h in bank.search(query, rerank=has_loan, min_rerank_score=0.4, **options)]

    assert kept(FOLLOW_UP) == kept(NEW_SUBJECT, history=CHAT) == []
    assert kept(FOLLOW_UP, history=CHAT) == kept(FOLLOW_UP, phrasings="a loan") == ["loan"]


def test_a_floor_on_similarity_still_drops_a_stray_question(bank):
    assert bank.search(FOLLOW_UP, history=CHAT, min_similarity=0.35)[0].id == "loan"
    assert bank.search("who won at Hastings?", history=CHAT, min_similarity=0.35) == []


def test_labels_have_histories(bank, tmp_path):
    (table := tmp_path / "labels.csv").write_text(
        "history,question,document_id\n"
        + "".join(f'"Hello\n{text}",{FOLLOW_UP},{id}\n' for id, text in OPENERS.items())
    )
    rows = [
        {"_id": "card", "text": FOLLOW_UP, "history": [OPENERS["card"]]},
        {"_id": "loan", "text": FOLLOW_UP, "metadata": {"history": CHAT}},
    ]
    (lines := tmp_path / "queries.jsonl").write_text("\n".join(map(json.dumps, rows)))
    made = [FollowUp(FOLLOW_UP, [text]) for text in OPENERS.values()]
    qrels = {id: id for id in OPENERS}
    for labels in (read_labels(table), (read_queries(lines), qrels), (made, list(qrels))):
        result = evaluate(bank, *labels)
        assert len(result.queries) == 2 and result.means["hybrid"]["ndcg"] == 1


def test_the_command_and_the_service(tmp_path, capsys):
    retriever = built(tmp_path, model=None)

    def run(*turns):
        flags = [part for turn in turns for part in ("--history", turn)]
        status = cli.run(["search", FOLLOW_UP, "-i", str(tmp_path), "--json", *flags])
        out, errors = capsys.readouterr()
        return errors if status else json.loads(out)[0]["id"]

    assert run("[1] Hello", OPENERS["card"]) == "card"
    assert run(json.dumps(CHAT)) == run("[]", *map(json.dumps, CHAT)) == "loan"
    assert "not valid JSON" in run('[{"role": "user"')
    web = client_of(retriever)
    for history, id in (([OPENERS["card"]], "card"), (CHAT * 100, "loan")):
        body = {"query": FOLLOW_UP, "history": history}
        assert web.post("/search", json=body).json()["hits"][0]["id"] == id
        assert web.post("/context", json=body).json()["sources"][0]["id"] == id
    refused = web.post("/search", json={"query": FOLLOW_UP, "history": [{"role": "nobody"}]})
    assert refused.status_code == 422 and "unknown role" in refused.json()["error"]


def test_langchain(bank):
    messages = pytest.importorskip("langchain_core.messages")
    from hybrid_retriever.integrations.langchain import LangChainRetriever

    chat = messages.convert_to_messages([("system", PAGES["card"]), *CHAT])
    chat[-1] = messages.AIMessageChunk(chat[-1].content)
    chat.append(messages.ToolMessage(PAGES["card"], tool_call_id="1"))
    assert read_history(chat) == read_history(CHAT)
    assert LangChainRetriever(retriever=bank).invoke(FOLLOW_UP, history=chat)[0].id == "loan"


def test_llama_index(bank):
    llms = pytest.importorskip("llama_index.core.llms")
    from llama_index.core.chat_engine import ContextChatEngine
    from llama_index.core.memory import Memory

    from hybrid_retriever.integrations.llama_index import LlamaIndexRetriever

    assert read_history([llms.ChatMessage(**each) for each in CHAT]) == read_history(CHAT)
    for subject, opener in OPENERS.items():
        memory = Memory.from_defaults()
        retriever = LlamaIndexRetriever(bank, 1, memory=memory)
        engine = ContextChatEngine.from_defaults(retriever, memory=memory, llm=llms.MockLLM(1))
        engine.chat(opener)
        assert engine.chat(FOLLOW_UP).source_nodes[0].node_id == subject


def test_haystack(bank):
    haystack = pytest.importorskip("haystack")
    from haystack.dataclasses import ChatMessage

    from hybrid_retriever.integrations.haystack import HaystackRetriever

    chat = list(map(ChatMessage.from_openai_dict_format, CHAT))
    assert read_history([ChatMessage.from_system("Be brief."), *chat]) == read_history(CHAT)
    pipeline = haystack.Pipeline()
    pipeline.add_component("find", HaystackRetriever(bank))
    found = pipeline.run({"query": FOLLOW_UP, "history": chat})
    assert found["find"]["documents"][0].id == "loan"
