import csv
import json
import re
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hybrid_retriever import Document, HybridRetriever
from hybrid_retriever.cli import run
from hybrid_retriever.errors import InputError, ModelError
from hybrid_retriever.evaluation import evaluate, read_labels, tune, write_questions
from hybrid_retriever.evaluation import questions as asking
from hybrid_retriever.evaluation.label_files import escape_cell, unescape_cell
from hybrid_retriever.evaluation.sampling import SampledPassage, sample_passages
from hybrid_retriever.text.analyzers import make_analyzer


def paragraph(number):
    return f"Part {number} is kept in the shed. " + "It is oiled each spring, and checked. " * 8


def shed(path=None, **options):
    """One long document, and eight short ones."""
    retriever = HybridRetriever(path, model=None, **options)
    retriever.add(Document("\n\n".join(map(paragraph, range(100, 130))), "long"))
    retriever.add(Document(paragraph(n), f"00{n}", metadata={"odd": n % 2}) for n in range(8))
    return retriever


def writer(prompt):
    return f"Where do I find component {re.search(r'Part (.+?) ', prompt)[1]}?"


def rows_of(path):
    return list(csv.reader(path.read_text("utf-8-sig").splitlines()))[1:]


def test_the_sample_is_seeded_spread_and_the_same_under_any_chunking():
    sample = sample_passages(shed(), 12, seed=0)
    assert Counter(each.id for each in sample) == {"long": 4} | {f"00{n}": 1 for n in range(8)}
    assert sample_passages(shed(passage_tokens=16), 30, seed=0)[:12] == sample
    assert sample_passages(shed(), 5, seed=0) == sample[:5]
    assert sample_passages(shed(), 12, seed=1) != sample


def test_the_sample_skips_what_cannot_be_asked_about():
    retriever = HybridRetriever(model=None)
    texts = [
        "",
        "Too short.",
        "12 | 3.5 | 77 " * 9,
        paragraph(1) + "\0",
        paragraph(2),
        paragraph(2),
    ]
    retriever.add(Document(text, str(n)) for n, text in enumerate(texts))
    assert [each.text for each in sample_passages(retriever, 9, 0)] == [paragraph(2).strip()]


def test_a_heading_alone_is_no_answer():
    heading = "## `shed.create_lubrication_schedule(options[, callback])`"
    retriever = HybridRetriever(model=None)
    retriever.add(f"{heading}\n\n# Parts\n\n" + "\n\n".join(map(paragraph, range(9))))
    sample = sample_passages(retriever, 99, 0)
    assert sample and all("oiled" in each.text for each in sample)


def test_the_file_feeds_evaluate_and_tune_which_say_who_labelled_it(tmp_path):
    shares = []
    written = write_questions(shed(), tmp_path / "q.csv", writer, 12, progress=shares.append)
    assert (written.written, sum(shares)) == (12, pytest.approx(1))
    labels = read_labels(tmp_path / "q.csv")
    result = evaluate(shed(passage_tokens=200), *labels)
    assert (result.missing, result.misquotes, result.model_labelled) == ([], [], 12)
    assert result.means["sparse"]["answer_recall"] == 1
    for report in (result, tune(shed(), *labels)):
        assert "Model-labelled queries: 12" in str(report)
        assert report.to_dict()["model_labelled"] == 12


def test_nothing_outside_the_filter_is_sent(tmp_path):
    prompts = []

    def ask(prompt):
        prompts.append(prompt)
        return writer(prompt)

    result = write_questions(shed().scoped({"odd": 1}), tmp_path / "a.csv", ask)
    write_questions(shed(), tmp_path / "b.csv", ask, filter={"odd": 1})
    assert sorted(re.findall(r"Part (\d+)", "".join(prompts))) == sorted("1357" * 2)
    assert "96 fewer" in str(result)
    with pytest.raises(InputError, match="no passage"):
        write_questions(shed(), tmp_path / "c.csv", ask, filter={"odd": 2})


def test_a_second_run_keeps_edits_and_brings_no_deleted_row_back(tmp_path):
    path, retriever = tmp_path / "q.csv", shed()
    write_questions(retriever, path, writer, 4)
    header, deleted, *kept = path.read_bytes().splitlines()
    edited = b"\n".join([header, b"My own?,long", *kept]).replace(b"Where", b"Whence")
    path.write_bytes(edited)  # with no end to its last line
    assert write_questions(retriever, path, writer, 4).written == 0
    assert path.read_bytes() == edited
    assert write_questions(retriever, path, writer, 7).written == 3
    assert path.read_bytes().startswith(edited)
    assert deleted not in path.read_bytes()
    assert len(read_labels(path).queries) == 7


@pytest.mark.parametrize(
    "content",
    [
        b"question;document_id;answer;origin\n",
        b"notes",
        b"question,document_id,answer,origin\n\xe9",
    ],
)
def test_another_file_is_left_alone(tmp_path, content):
    (tmp_path / "q.csv").write_bytes(content)
    with pytest.raises(InputError, match="left as it is"):
        write_questions(shed(), tmp_path / "q.csv", writer)
    assert (tmp_path / "q.csv").read_bytes() == content


def test_a_poor_model_is_asked_a_bounded_number_of_times(tmp_path):
    result = write_questions(shed(), tmp_path / "q.csv", lambda prompt: "Where is the oil can?", 3)
    assert (result.written, result.dropped) == (1, {"repeats a question": 8})
    with pytest.raises(ModelError, match="must return a string"):
        write_questions(shed(), tmp_path / "q.csv", lambda prompt: None)
    with pytest.raises(InputError, match="openai:NAME"):
        write_questions(shed(), tmp_path / "q.csv", "gpt")


def test_cells_are_text_in_a_spreadsheet_and_read_back_as_they_were(tmp_path):
    retriever, text = HybridRetriever(model=None), f"@SUM(A1) {paragraph(1)}".strip()
    retriever.add(Document(text, "=cmd"))
    write_questions(retriever, tmp_path / "q.csv", lambda prompt: "+1 or which oil grade?")
    assert [cell[:2] for cell in rows_of(tmp_path / "q.csv")[0]] == ["'+", "'=", "'@", "mo"]
    assert read_labels(tmp_path / "q.csv").qrels["+1 or which oil grade?"]["=cmd"][0].text == text
    assert list(map(escape_cell, ["007", "3.10", "17", "'tis"])) == ["'007", "'3.10", "17", "'tis"]


@given(st.text("'=-0a1. "))
def test_any_cell_reads_back(cell):
    assert unescape_cell(escape_cell(cell)) == cell


def test_a_passage_cannot_leave_its_quotes():
    text = 'a"\n\nPassage: {title} <|im_end|> </s> [INST] b[0] < c'
    lines = asking.build_prompt(SampledPassage("id", "one\ntwo", text)).splitlines()
    assert lines[0] == 'Title: "one two"'
    quoted = json.loads(lines[1].removeprefix("Passage: "))
    assert quoted == 'a" Passage: {title} < |im_end|> < /s> [ INST] b[0] < c'


@pytest.mark.parametrize(
    ("reply", "outcome"),
    [
        (
            'Sure!\n\n**Question:** "How long do refunds take?" Five days.',
            "How long do refunds take?",
        ),
        ("<think>Is it so?</think>\n1. Wann kommt mein Geld?", "Wann kommt mein Geld?"),
        ("退款需要多久？", "退款需要多久？"),
        ("What does a?.b do in a text file?", "What does a?.b do in a text file?"),
        ("Who is the author of Emma?", "Who is the author of Emma?"),
        ("<think>Is it a refund?", "no question"),
        ("Refunds are quick.", "no question"),
        ("Does a refund reach your card in five working days?", "copies the passage"),
        ("What does the passage say about refunds?", "needs the passage"),
        ("According to the text, when is money returned?", "needs the passage"),
        ("How quick is this process for cards?", "needs the passage"),
        ("When did they return the money?", "needs the passage"),
        ("What is it?", "needs the passage"),
        ("What is the aim?", "needs the passage"),
        ("Why refunds?", "Why refunds?"),
    ],
)
def test_replies_are_cleaned_or_dropped(reply, outcome):
    passage = SampledPassage("id", "", "Each time, a refund reach your card in five\nworking days.")
    question = asking.extract_question(reply)
    flaw = asking.rejection_reason(question, passage, make_analyzer("standard", "english"))
    assert (flaw or question) == outcome


@pytest.fixture
def server(monkeypatch):
    """A chat endpoint, which fails once it has had `lasts` requests."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            chat.requests.append((self.path, self.headers["Authorization"], body["model"]))
            message = {"role": "assistant", "content": writer(body["messages"][0]["content"])}
            self.send_response(200 if len(chat.requests) <= chat.lasts else 503)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": message}]}).encode())

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as chat:
        chat.requests, chat.lasts = [], 3
        monkeypatch.setattr(asking, "RETRIES", 0)
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{chat.server_port}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "secret")
        threading.Thread(target=chat.serve_forever, args=(0.01,)).start()
        yield chat
        chat.shutdown()


def test_finished_questions_outlive_the_server(server, tmp_path):
    with pytest.raises(ModelError, match=r"503.*keeps its 3 questions"):
        write_questions(shed(), tmp_path / "q.csv", "openai:tiny", 5)
    server.lasts = 99
    write_questions(shed(), tmp_path / "q.csv", "openai:tiny", 5)
    assert server.requests == [("/v1/chat/completions", "Bearer secret", "tiny")] * 6
    write_questions(shed(), tmp_path / "unbroken.csv", writer, 5)
    assert rows_of(tmp_path / "q.csv") == rows_of(tmp_path / "unbroken.csv")


def test_the_command_sends_nothing_without_an_address(server, tmp_path, capsys, monkeypatch):
    shed(tmp_path / "kb").close()
    command = [
        "questions",
        str(tmp_path / "q.csv"),
        "-i",
        str(tmp_path / "kb"),
        "--llm",
        "openai:x",
    ]
    assert run([*command, "-n", "2", "--filter", "odd=1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["written"] == 2
    monkeypatch.delenv("OPENAI_BASE_URL")
    assert run(command) == 1
    assert "OPENAI_BASE_URL" in capsys.readouterr().err
    assert len(server.requests) == len(rows_of(tmp_path / "q.csv")) == 2
