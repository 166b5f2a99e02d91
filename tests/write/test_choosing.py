"""A new index chooses its model and language. Word encoders stand in for the real models."""

import json
import logging
import pickle
import subprocess
import sys
from itertools import count, islice

import pytest
from conftest import WordEncoder, shared
from sample_languages import ENGLISH, FRENCH, GERMAN, RUSSIAN, notes

from hybrid_retriever import HybridRetriever, cli
from hybrid_retriever.cli.output import NoteHandler
from hybrid_retriever.errors import InputError, ModelError
from hybrid_retriever.models import transformer
from hybrid_retriever.models.encoders import SHORT_NAMES, CustomEncoder
from hybrid_retriever.settings import Settings
from hybrid_retriever.store.migration import upgraded_settings
from hybrid_retriever.store.store import Store
from hybrid_retriever.sync import sync

NAMES = {full: short for short, full in SHORT_NAMES.items()}


@pytest.fixture(autouse=True)
def loaded(monkeypatch):
    """The short names of the models that were loaded."""
    names = []

    def load(name):
        names.append(NAMES[name])
        return CustomEncoder(WordEncoder(name, dimension=384))

    monkeypatch.setattr(transformer, "TransformerEncoder", load)
    return names


def choice(retriever):
    info = retriever.info()
    return NAMES.get(info["model"], info["model"]), info["language"]


def choice_for(documents, **options):
    retriever = HybridRetriever(**options)
    retriever.add(documents)
    return choice(retriever)


def misfits(caplog):
    return [message for message in caplog.messages if "no longer fits" in message]


@pytest.mark.parametrize(
    ("documents", "language"),
    [
        (GERMAN, "german"),
        (FRENCH, "french"),
        (RUSSIAN, "russian"),
        (["Der Hund schläft."], "german"),
        (["图书馆周末开放。"], None),
        (["東京は日本の首都です。"], None),
        (["비밀번호를 재설정하세요"], None),
        (["ห้องสมุดเปิดทุกวัน"], None),
        (["הספרייה פתוחה בכל יום"], None),
        (["Tôi muốn đặt lại mật khẩu"], None),
        (notes(ENGLISH, 6) + notes(GERMAN, 4), "english"),
        (notes(ENGLISH, 4) + notes(GERMAN, 6), "german"),
        (notes(["图书馆周末开放。"], 6) + notes(FRENCH, 4), "french"),
    ],
)
def test_other_languages_get_the_multilingual_model(documents, language, loaded):
    assert choice_for(documents) == ("multilingual", language)
    assert set(loaded) == {"multilingual"}


@pytest.mark.parametrize(
    "documents",
    [
        ENGLISH,
        ["banana", "kiwi", "die casting", "Los Angeles", ""],
        ["ERR_CONN_RESET: the peer hung up.", "Call us."],
        ["fourier series approximation algorithm"],
        ["Hans Müller, Jürgen Schmidt, Günther Weiß", "José García; María Fernández"],
        ["name: Jürgen Müller\ncity: München\nrole: engineer", "name: 张伟\ncity: Boston, MA"],
        ["| SKU-1234 | 12.50 | 2024-01-01 |", "α β γ δ", "a b c d e"],
        ["for (int i = 0; i < n; i++) { y[i] += a * x[i]; }", "def de(la, el): return la(el)"],
        ["Lorem ipsum dolor sit amet, consectetur adipiscing elit."],
        [*RUSSIAN[:1], *notes(ENGLISH, 10)],
        [" ".join(GERMAN * 500), *notes(ENGLISH, 200)],
    ],
)
def test_english_and_what_is_no_language_stay_english(documents, caplog):
    assert choice_for(documents) == ("english", "english")
    assert not caplog.messages


@pytest.mark.parametrize(
    ("name", "language"),
    [("xquad-de", "german"), ("xquad-ru", "russian"), ("xquad-zh", None)]
    + [(name, "english") for name in ("xquad-en", "cosqa", "cacm", "aws")],
)
def test_real_collections(name, language):
    with shared(f"data/{name}/corpus.jsonl").open(encoding="utf-8") as lines:
        texts = [json.loads(line)["text"][:2000] for line in islice(lines, 240)]
    assert choice_for(texts, model=None) == (None, language)


@pytest.mark.parametrize(
    ("options", "documents", "expected"),
    [
        ({"model": None}, GERMAN, (None, "german")),
        ({"model": WordEncoder()}, GERMAN, ("words", "german")),
        ({"model": "fast"}, GERMAN, ("fast", "german")),
        ({"language": "german"}, ENGLISH, ("multilingual", "german")),
        ({"language": "english"}, GERMAN, ("multilingual", "english")),
        ({"language": None}, GERMAN, ("multilingual", None)),
        ({"language": None}, ENGLISH, ("english", None)),
    ],
)
def test_an_option_that_is_given_is_kept(options, documents, expected, tmp_path):
    assert choice_for(documents, **options) == expected
    for name in ("opened", "reindexed"):
        HybridRetriever(tmp_path / name).close()
    assert choice_for(documents, path=tmp_path / "opened", **options) == expected
    retriever = HybridRetriever(tmp_path / "reindexed")
    retriever.reindex(**options)
    retriever.add(documents)
    assert choice(retriever) == expected


def test_the_choice_is_said_stored_and_used(tmp_path, caplog):
    early = HybridRetriever(tmp_path)
    assert early.search("Häuser") == []
    HybridRetriever(tmp_path).add(GERMAN)
    assert caplog.messages == [
        "The documents are 100% German, so this index takes model='multilingual', "
        "language='german'."
    ]
    agreeing = HybridRetriever(tmp_path, model="multilingual", language="german")
    for retriever in (early, agreeing, pickle.loads(pickle.dumps(early))):
        assert retriever.info()["chosen"] == ["model", "language"]
        assert [hit.text for hit in retriever.search("Haus", mode="sparse")] == GERMAN[:1]
        assert retriever.search(GERMAN[1], mode="dense")[0].score == pytest.approx(1)
    with pytest.raises(InputError, match="language='german', not 'english'"):
        HybridRetriever(tmp_path, language="english")
    with pytest.raises(ModelError, match="cannot mix"):
        HybridRetriever(tmp_path, model="english")


def test_only_stored_documents_decide(tmp_path, loaded):
    retriever = HybridRetriever(tmp_path / "kb")
    retriever.add([])
    retriever.configure(k1=2)
    retriever.reindex(overlap=4)
    retriever.compact()
    assert retriever.info()["undecided"] == ["model", "language"]
    with pytest.raises(InputError, match="overlap"):
        HybridRetriever(tmp_path / "kb", language="french", overlap=9)
    assert not loaded
    with pytest.raises(InputError, match="item 1100"):
        retriever.add([*notes(ENGLISH, 1100), 7])
    retriever.save(tmp_path / "copy")
    for each in (pickle.loads(pickle.dumps(retriever)), HybridRetriever(tmp_path / "copy")):
        each.add(GERMAN)
        assert (*choice(each), each.ranking.k1) == ("multilingual", "german", 2)


def test_an_empty_index_of_an_earlier_release_keeps_its_settings(tmp_path):
    stored = {"recipe": {}, "ranking": {}, "space": {}}
    Store(tmp_path, None, 1).create(Settings.from_dict(upgraded_settings(stored)))
    assert choice_for(GERMAN, path=tmp_path) == ("english", "english")


def test_a_stream_is_read_only_a_little_ahead():
    numbers = count()
    endless = (f"{GERMAN[0]} {number}" for number in numbers)
    with pytest.raises(ZeroDivisionError):
        HybridRetriever(model=None).add(endless, progress=lambda count: 1 / 0)
    assert next(numbers) == 1024


def test_a_list_is_sampled_from_end_to_end():
    assert choice_for(notes(ENGLISH, 1100) + notes(FRENCH, 2000), model=None) == (None, "french")


@pytest.mark.parametrize(("first", "rest"), [(ENGLISH, GERMAN), (GERMAN, ENGLISH)])
def test_sync_samples_the_whole_folder(first, rest, tmp_path, caplog):
    (tmp_path / "a.txt").write_text(" ".join(first * 400), "utf-8")
    for number in range(30):
        (tmp_path / f"b{number}.txt").write_text(" ".join(rest * 10), "utf-8")
    retriever = HybridRetriever(model=None)
    sync(retriever, tmp_path)
    assert choice(retriever) == choice_for(rest, model=None)
    assert not misfits(caplog)
    for file in tmp_path.iterdir():
        file.write_text(" ".join(RUSSIAN), "utf-8")
    sync(retriever)
    assert len(misfits(caplog)) == 1


@pytest.mark.parametrize("rival", [ENGLISH, notes(GERMAN, 2)])
def test_of_two_writers_the_first_to_commit_decides(rival, tmp_path):
    slow, quick = HybridRetriever(tmp_path), HybridRetriever(tmp_path)
    assert slow.add(GERMAN, progress=lambda count: quick.add(rival)) == (len(GERMAN), 0, 0)
    assert choice(slow) == choice(quick) == choice_for(rival)
    assert len(quick) == len(GERMAN) + len(rival)
    assert quick.search(GERMAN[0], mode="dense")[0].score == pytest.approx(1)
    assert quick.search("alten Häuser", mode="sparse")[0].id in slow
    assert HybridRetriever.check(tmp_path) == []


@pytest.mark.parametrize("options", [{}, {"language": "german"}])
def test_vectors_of_the_default_model_keep_it(options):
    vectors = HybridRetriever().embed(GERMAN)
    documents = [{"text": text, "embedding": v} for text, v in zip(GERMAN, vectors, strict=True)]
    assert choice_for(documents, **options) == ("english", "german")

    retriever = HybridRetriever(**options)
    [vector] = retriever.embed(GERMAN[:1])
    retriever.add(GERMAN)
    assert retriever.search("", embedding=vector, mode="dense")[0].score == pytest.approx(1)

    retriever = HybridRetriever(**options)
    retriever.add(notes(GERMAN, 3))
    with pytest.raises(InputError, match=r"is not from .*multilingual"):
        retriever.add(documents)
    own = retriever.embed(GERMAN)[0]
    with pytest.raises(InputError, match="is not from"):  # the real models are about this close
        retriever.add({"text": GERMAN[0], "embedding": 0.6 * own + 0.8 * vectors[0]})
    assert retriever.add({"text": text, "embedding": own} for text in ("", GERMAN[0])).added == 2


def test_a_misfit_is_told_once_with_advice_that_works(tmp_path, caplog):
    retriever = HybridRetriever(tmp_path)
    retriever.add(notes(ENGLISH, 30))
    retriever.add(RUSSIAN[0])
    assert not misfits(caplog)
    for text in notes(RUSSIAN, 10):
        HybridRetriever(tmp_path).add(text)
    retriever.add(notes(GERMAN, 100))
    [message] = misfits(caplog)
    assert "% Russian" in message
    assert message.endswith("reindex with model='multilingual'.")
    assert choice(retriever) == ("english", "english")
    retriever.reindex(model="multilingual")
    assert retriever.info()["chosen"] == ["language"]


def test_only_what_the_index_chose_can_be_a_misfit(caplog):
    for options in ({"model": None}, {"model": "english", "language": "english"}):
        retriever = HybridRetriever(**options)
        retriever.add(ENGLISH)
        retriever.add(notes(GERMAN, 20))
    [message] = misfits(caplog)
    assert message.endswith("reindex with language='german'.")


def test_the_command_says_it_in_its_own_words(tmp_path, monkeypatch, capsys, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.getLogger("hybrid_retriever"), "handlers", [NoteHandler()])
    (tmp_path / "a.txt").write_text(" ".join(FRENCH), "utf-8")
    assert cli.run(["index", "a.txt", "-i", "kb"]) == cli.run(["info", "-i", "kb"]) == 0
    out, err = capsys.readouterr()
    assert "takes --model multilingual --language french." in err
    assert "french (chosen by the first documents)" in out


def test_searches_and_english_prose_do_without_the_identifier(tmp_path):
    HybridRetriever(tmp_path, model=None).add(GERMAN)
    code = f"""if True:
        import sys
        from hybrid_retriever import HybridRetriever
        assert HybridRetriever({str(tmp_path)!r}).search("Haus")
        HybridRetriever(model=None).add({ENGLISH!r})
        assert "py3langid" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", code], check=True)
