import shutil
import tracemalloc

import numpy as np
import pytest
from conftest import WordEncoder

from hybrid_retriever import Document, HybridRetriever
from hybrid_retriever.errors import InputError, ModelError, StorageError
from hybrid_retriever.store import records
from hybrid_retriever.write import segments

MODES = ["sparse", "dense", "hybrid"]


@pytest.fixture
def encoder():
    return WordEncoder()


@pytest.fixture(params=["memory", "folder"])
def retriever(request, tmp_path, encoder):
    path = tmp_path / "données 索引 #1?%20" if request.param == "folder" else None
    with HybridRetriever(path, model=encoder) as retriever:
        yield retriever


def notes(**texts):
    return [{"id": id, "text": text} for id, text in texts.items()]


def filler(count, prefix="filler"):
    return [{"id": f"{prefix}{n}", "text": f"plain note {n}"} for n in range(count)]


def ids(hits):
    return [hit.id for hit in hits]


def test_a_lone_string_is_one_document_and_one_id(retriever):
    assert retriever.add("one string").added == 1
    retriever.add(notes(**{"one-id": "x", "o": "y"}))
    assert retriever.delete("one-id") == 1
    assert len(retriever) == 2 and retriever.get("o").text == "y"


def test_equal_texts_with_ids_stay_apart_and_without_collapse(retriever):
    retriever.add([Document("tin cup", id, metadata={"owner": id}) for id in "pq"])
    assert [hit.metadata for hit in retriever.search("cup")] == [{"owner": "p"}, {"owner": "q"}]
    twins = [Document("rug", metadata=each) for each in ({"a": 1, "b": 2}, {"b": 2, "a": 1}, {})]
    assert retriever.add(twins).added == 2


@pytest.mark.parametrize("mode", MODES)
def test_deleted_and_replaced_text_never_returns(retriever, mode):
    retriever.add([*filler(50), *notes(a="oak desk", b="oak shelf " * 900, c="oak stool")])
    retriever.delete("a")
    assert retriever.add(notes(b="oak peg", c="oak stool", d="oak bed")) == (1, 1, 1)
    hits = [hit for hit in retriever.search("oak desk shelf", 100, mode=mode) if "oak" in hit.text]
    assert sorted((hit.id, hit.text) for hit in hits) == [
        ("b", "oak peg"),
        ("c", "oak stool"),
        ("d", "oak bed"),
    ]
    assert retriever.get("a") is None


def test_a_deleted_note_leaves_no_trace_in_scores(retriever):
    retriever.add(filler(50))
    before = retriever.search("plain note 7 zebra")
    retriever.add([*notes(z="zebra note " * 30), *filler(20, "more")])
    retriever.delete(["z", *(f"more{n}" for n in range(20))])
    assert retriever.search("plain note 7 zebra") == before


@pytest.mark.parametrize(
    ("third", "named"),
    [
        ({"id": "x", "text": "again"}, "'x'.*came earlier"),
        ({"id": "z"}, '"text" is missing'),
        ({"text": b"bytes"}, "must be a string"),
        ({"text": "t", "tenant": "acme"}, "unknown key 'tenant'"),
        ({"text": "t", "id": 1.5}, "an id must be a string"),
        ({"text": "t", "metadata": []}, "must be a mapping"),
        (None, "NoneType"),
    ],
)
def test_a_bad_item_is_named_and_nothing_changes(retriever, third, named):
    retriever.add(notes(x="old"))
    with pytest.raises(InputError, match=f"item 2.*{named}"):
        retriever.add([*notes(x="new", y="new"), third])
    assert [(hit.id, hit.text) for hit in retriever.search("new old")] == [("x", "old")]


def test_a_repeated_id_is_found_late_in_a_long_stream(monkeypatch):
    monkeypatch.setattr(records, "IDS_IN_MEMORY", 10)
    retriever = HybridRetriever(model=None)
    with pytest.raises(InputError, match=r"item 600 .*'filler20'"):
        retriever.add([*filler(600), *notes(filler20="again")])
    assert len(retriever) == 0


def test_a_table_is_not_read_as_its_column_names():
    pandas = pytest.importorskip("pandas")
    with pytest.raises(InputError, match="rows"):
        HybridRetriever(model=None).add(pandas.DataFrame(notes(a="oak desk")))


def test_numpy_strings_and_numbers_are_ordinary_values(retriever):
    id, title, text = np.array(["a", "Desk", "oak desk"])
    retriever.add([Document(text, id, title), {"id": np.int64(7), "text": "rug"}])
    assert retriever.get("a") == Document("oak desk", "a", "Desk")
    assert retriever.delete(np.array([7])) == 1


@pytest.mark.parametrize(
    "arguments",
    [{}, {"filter": {}}, {"filter": {"$and": []}}, {"ids": {"a": 1}}, {"ids": ["a", None]}],
)
def test_a_delete_that_names_nothing_is_refused(retriever, arguments):
    retriever.add(notes(a="oak desk"))
    with pytest.raises(InputError):
        retriever.delete(**arguments)
    assert retriever.delete([]) == retriever.delete("absent") == 0
    assert len(retriever) == 1


@pytest.mark.parametrize(
    "filter",
    [
        {"id": {"$nin": ["a", "b"]}},
        {"id": "a"},
        {"tenant": "acme", "$not": {"id": "a"}},
        {"$or": [{"tenant": "zeta"}, {"id": {"$exists": False}}]},
    ],
)
def test_a_delete_by_a_key_that_no_document_has_is_refused(retriever, filter):
    assert retriever.delete(filter=filter) == 0  # nothing could be lost yet
    retriever.add(Document("note", id, metadata={"tenant": "acme"}) for id in "abc")
    retriever.add(Document("note", "gone", metadata={"id": "gone"}))
    retriever.delete("gone")
    with pytest.raises(InputError, match=r"key 'id'.*nothing was deleted"):
        retriever.delete(filter=filter)
    assert len(retriever) == 3


def test_deleting_a_null_tenant_deletes_only_that(retriever):
    retriever.add(Document("note", metadata=m) for m in ({"tenant": None}, {"tenant": "a"}, {}))
    assert retriever.delete(filter={"tenant": None}) == 1
    assert len(retriever) == 2


def test_only_changed_encoder_input_is_embedded(retriever, encoder):
    def embedded(text, **fields):
        encoder.documents.clear()
        retriever.add(Document(text, "a", **fields))
        return encoder.documents

    assert embedded("one\ftwo") == ["one", "two"]
    assert embedded("one\ftwo") == []
    assert embedded("one\ftwo", metadata={"seen": True}) == []
    assert embedded("zero\fone\ftwo") == ["zero"]
    assert embedded("one", title="T") == ["T\none"]
    encoder.documents.clear()
    retriever.compact()
    retriever.reindex(language="french")
    assert encoder.documents == []


def test_get_returns_what_was_added(retriever):
    document = Document("# x\r\n\0 ", "😀", " T ", {"k": [1]}, [0.1, *range(31)], markup=False)
    retriever.add(document)
    assert retriever.get("😀") == document


def test_a_stream_needs_no_more_memory_when_it_is_longer(tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "LARGEST_PART", 500)
    monkeypatch.setattr(segments, "SPOOL_BYTES", 1000)
    monkeypatch.setattr(records, "IDS_IN_MEMORY", 100)

    def peak(count):
        def stream():
            tracemalloc.start()
            yield from (f"{n} {'x' * 500}" for n in range(count))
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()

        assert HybridRetriever(tmp_path / str(count), model=None).add(stream()).added == count

    peaks = []
    for count in (600, 1200, 6000):  # the first loads the kernels
        peak(count)
    assert peaks[2] < 1.3 * peaks[1]


def test_segments_merge_by_themselves():
    retriever = HybridRetriever(model=None)
    for note in filler(200):
        retriever.add(note)
        assert retriever.info()["segments"] <= 4


def test_full_segments_of_long_passages_are_not_merged_again_and_again(tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "SEGMENT_CHARACTERS", 10_000)
    retriever = HybridRetriever(tmp_path, model=None)
    retriever.add(f"{n} {'word ' * 200}" for n in range(30))
    full = set(tmp_path.glob("*.segment"))
    retriever.add("a short note")
    assert len(full) == 3 and full < set(tmp_path.glob("*.segment"))


def test_compact_leaves_no_deleted_text_in_any_file(tmp_path, encoder):
    def files_with_secrets():
        return [file.name for file in tmp_path.iterdir() if b"secret" in file.read_bytes()]

    retriever, reader = (HybridRetriever(tmp_path, model=encoder) for _ in range(2))
    doomed = Document("secret text " * 2000, "secret-id", "secret title", {"secret": "secret"})
    retriever.add([*filler(300), doomed, *notes(kept="secret draft")])
    retriever.add(notes(kept="final"))
    retriever.delete("secret-id")
    assert ids(reader.search("final", 1)) == ["kept"] and files_with_secrets()
    retriever.compact()
    assert files_with_secrets() == []
    assert ids(reader.search("final", 1)) == ["kept"]


def test_save_copies_everything_and_overwrites_nothing(retriever, encoder, tmp_path):
    retriever.add([*filler(30), *notes(a="oak desk")])
    retriever.delete("filler3")
    retriever.save(tmp_path / "new" / "copy")
    copy = HybridRetriever(tmp_path / "new" / "copy", model=encoder)
    assert copy.search("oak note 3", 50) == retriever.search("oak note 3", 50)
    copy.delete("a")
    assert retriever.get("a")
    with pytest.raises(StorageError, match="already holds an index"):
        retriever.save(tmp_path / "new" / "copy")
    with pytest.raises(StorageError, match="holds 'copy'"):
        retriever.save(tmp_path / "new")
    assert len(copy) == 29


def test_settings_come_back_from_the_path_alone(tmp_path):
    options = {"language": "french", "k1": 0.7, "weights": {"sparse": 3}}
    with HybridRetriever(tmp_path, model=None, **options) as retriever:
        retriever.add(["les chevaux mangent", "un cheval et un cheval", "des pommes"])
        hits = retriever.search("cheval")
    assert len(hits) == 2 and HybridRetriever(tmp_path).search("cheval") == hits
    assert HybridRetriever(tmp_path, k1=2).search("cheval") != hits
    HybridRetriever(tmp_path).configure(k1=2)
    assert HybridRetriever(tmp_path).ranking.k1 == 2
    with pytest.raises(StorageError, match="closed"):
        retriever.search("cheval")


def test_another_model_or_language_needs_a_reindex(tmp_path):
    first, second = WordEncoder("first"), WordEncoder("second")
    retriever = HybridRetriever(tmp_path, model=first)
    retriever.add(["les chevaux", "des pommes"])
    with pytest.raises(ModelError, match=r"'first'.*'second'"):
        HybridRetriever(tmp_path, model=second)
    with pytest.raises(InputError, match=r"'english'.*'french'.*reindex"):
        HybridRetriever(tmp_path, language="french")
    other = HybridRetriever(tmp_path, model=first)
    retriever.reindex(language="french")
    assert "sparse" in other.search("cheval")[0].legs
    retriever.reindex(model=second)
    fresh = HybridRetriever(model=second, language="french")
    fresh.add(["les chevaux", "des pommes"])
    assert retriever.search("cheval") == fresh.search("cheval")
    with pytest.raises(ModelError, match="second"):
        other.search("cheval")


def test_a_reindex_keeps_own_embeddings_or_refuses(retriever):
    retriever.add(Document("oak", "own", embedding=np.ones(32)))
    with pytest.raises(InputError, match="'own'"):
        retriever.reindex(model=WordEncoder("other"))
    retriever.reindex(model=None)
    assert ids(retriever.search("", embedding=np.ones(32), mode="dense")) == ["own"]


def test_a_custom_analyzer_is_adopted_only_by_a_reindex_that_succeeds(tmp_path):
    def refuse(count):
        raise RuntimeError("stop")

    retriever = HybridRetriever(tmp_path, model=None, analyzer=str.split)
    retriever.add("Oak desk")
    with pytest.raises(RuntimeError):
        retriever.reindex(analyzer=list, progress=refuse)
    retriever.add("Oak bed")
    assert (len(retriever.search("Oak")), len(retriever.search("k"))) == (2, 0)
    retriever.reindex(analyzer=list)
    assert len(retriever.search("k")) == 2
    with pytest.raises(InputError, match="custom analyzer"):
        HybridRetriever(tmp_path)


def test_a_mistyped_path_makes_no_folder(tmp_path):
    with pytest.raises(StorageError, match=r"no index at .*typo"):
        HybridRetriever(tmp_path / "typo", create=False)
    with pytest.raises(StorageError, match=r"no index at .*typo"):
        HybridRetriever.check(tmp_path / "typo")
    with pytest.raises(InputError):
        HybridRetriever(tmp_path / "typo", language="klingon")
    with pytest.raises(InputError, match="must name a folder"):
        HybridRetriever("")
    assert not any(tmp_path.iterdir())


def test_an_open_retriever_follows_a_folder_that_is_replaced(tmp_path):
    path, backup = tmp_path / "index", tmp_path / "backup"
    old = HybridRetriever(path, model=None)
    old.add([*filler(30), *notes(a="oak desk")])
    old.save(backup)
    old.delete("a")
    shutil.rmtree(path)
    with pytest.raises(StorageError, match=r"catalogue\.sqlite"):
        old.search("oak")
    backup.rename(path)
    HybridRetriever(path).delete("filler1")
    assert ids(old.search("oak")) == ["a"]
    shutil.rmtree(path)
    HybridRetriever(path, model=None).add(notes(b="oak bed"))
    old.add(notes(c="oak cot"))
    assert ids(HybridRetriever(path).search("oak")) == ids(old.search("oak")) == ["b", "c"]


def test_a_small_write_merges_little_and_segments_stay_few(monkeypatch):
    monkeypatch.setattr(segments, "SMALL_MERGE", 16)
    monkeypatch.setattr(segments, "MOST_WAITING", 8)
    retriever, built, build = HybridRetriever(model=None), [], segments.build_arrays
    retriever.add({"id": n, "text": f"old w{n}"} for n in range(300))
    monkeypatch.setattr(
        segments,
        "build_arrays",
        lambda entries, by: built.append(len(entries)) or build(entries, by),
    )
    for n in range(200):
        retriever.add({"id": n, "text": f"new w{n}"})
        assert retriever.info()["segments"] < 12
    assert 0 < sum(size > 16 for size in built) <= 3
    retriever.catch_up()
    assert retriever.info()["segments"] <= 3
    assert len(retriever.search("new", 300)) == 200
