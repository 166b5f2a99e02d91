"""A sync never drops metadata that may restrict a document. Where it cannot give it, it fails."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from reading import tree

from hybrid_retriever import HybridRetriever, cli
from hybrid_retriever.errors import InputError
from hybrid_retriever.sync import forget, run, sync

HR, STAFF = {"access": "hr"}, {"access": "staff"}


@pytest.fixture
def retriever(tmp_path, encoder, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(run, "CLOCK_TICK", 0)  # so that files which were just written get stamps
    write({"docs/open.md": "x open", "docs/hr/pay.md": "x pay"})
    with HybridRetriever(tmp_path / "kb", model=encoder) as retriever:
        yield retriever


def write(files):
    tree(Path(), files)


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def by_folder(path):
    return HR if "hr" in path.parts[-2:] else STAFF


def visible(retriever):
    """The texts that someone outside HR is shown."""
    return {retriever.get(id).text for id in retriever.ids({"access": {"$ne": "hr"}})}


def test_a_mapping_is_remembered_until_it_is_changed_or_cleared(retriever, encoder):
    sync(retriever, "docs", metadata=HR)
    write({"docs/new.md": "x new"})
    retriever.reindex(passage_tokens=100)
    assert sync(retriever).files_read == 1
    assert visible(retriever) == set()
    encoder.documents.clear()
    assert sync(retriever, "docs", metadata=STAFF).updated == 3
    sync(retriever, "docs", metadata={"language": "en"})
    assert retriever.count({**STAFF, "language": "en"}) == 3
    sync(retriever, "docs", metadata={})
    assert retriever.count({"access": {"$exists": True}}) == 0
    assert encoder.documents == []


def test_a_new_answer_of_the_function_is_stored_and_nothing_embedded(retriever, encoder):
    sync(retriever, "docs", metadata=lambda path: STAFF)
    encoder.documents.clear()
    result = sync(retriever, metadata=by_folder)
    assert (result.files_read, result.updated, encoder.documents) == (1, 1, [])
    assert visible(retriever) == {"x open"}


@pytest.mark.parametrize("sources", [None, "docs", "docs/hr", "docs/hr/pay.md"])
def test_without_its_function_a_source_is_left_alone(retriever, sources):
    sync(retriever, "docs", metadata=by_folder)
    write({"docs/hr/pay.md": "x more pay", "docs/hr/new.md": "x new"})
    assert "with metadata= again" in str(sync(retriever, sources).failed)
    assert (visible(retriever), len(retriever)) == ({"x open"}, 2)
    assert not sync(retriever, "docs", metadata=by_folder).failed
    assert (visible(retriever), len(retriever)) == ({"x open"}, 3)


@pytest.mark.parametrize("junk", [KeyError, None, "hr", {"access": {"hr"}}, {"Folder": "a"}])
def test_a_file_for_which_the_function_fails_stays_as_it_was(retriever, junk):
    def function(path):
        if junk is KeyError:
            return {"open.md": STAFF}[path.name]
        return junk if "hr" in path.parts[-2:] else STAFF

    sync(retriever, "docs", metadata=by_folder)
    write({"docs/hr/pay.md": "x more pay", "docs/hr/new.md": "x new", "docs/open.md": "x again"})
    assert sync(retriever, metadata=function).failed.keys() == {"docs/hr/pay.md", "docs/hr/new.md"}
    assert (visible(retriever), len(retriever)) == ({"x again"}, 2)


@pytest.mark.parametrize(
    "options", [{"metadata": ["a"]}, {"metadata": {"source": "a"}}, {"base_url": "javascript:a"}]
)
def test_bad_labels_are_refused(retriever, options):
    with pytest.raises(InputError):
        sync(retriever, "docs", **options)
    assert len(retriever) == 0


def test_one_tenant_is_not_given_the_metadata_of_another(retriever):
    write({"other/a.md": "x"})
    sync(retriever, "docs", metadata=HR)
    sync(retriever, "other", metadata=STAFF)
    with pytest.raises(InputError, match="name those"):
        sync(retriever, metadata=STAFF)


@pytest.mark.parametrize(
    ("own", "filter"),
    [
        ({"access": "all"}, {"access": "all"}),
        ({"Access": "all"}, {"Access": "all"}),
        ({"metadata": {"access": "all"}}, {"access": "all"}),
        ({"acl.groups": "all"}, {"acl.groups": "all"}),
        ({"folder": "public"}, {"folder": "public"}),
        ({"folder": "public"}, {"folder": {"$ne": "docs"}}),
    ],
)
def test_a_file_cannot_widen_who_sees_it(retriever, own, filter):
    front_matter = f"---\n{json.dumps(own)}\n---\nx"
    write({"docs/a.md": front_matter, "docs/b.jsonl": lines(own | {"text": "x"})})
    result = sync(retriever, "docs", metadata=HR | {"acl": {"groups": ["hr"]}})
    assert (len(retriever), retriever.count(filter), visible(retriever)) == (4, 0, set())
    assert "stored as 'own_" in result.notes["docs/b.jsonl"][0]


def test_front_matter_cannot_pass_for_another_file(retriever):
    write({"docs/a.md": "---\nSource: public.md\n---\nx"})
    sync(retriever, "docs")
    assert retriever.count({"source": "public.md"}) == 0
    assert retriever.get("docs/a.md").metadata["own_Source"] == "public.md"


def test_what_is_kept_of_a_broken_file_gets_the_new_metadata(retriever):
    write(
        {
            "docs/a.jsonl": lines({"id": "1", "text": "x one"}),
        }
    )
    sync(retriever, "docs", metadata=STAFF)
    write({"docs/open.md": "---\ncut: off", "docs/a.jsonl": '{"id": "1", "te'})
    os.remove("docs/hr/pay.md")
    assert len(sync(retriever, metadata=HR).failed) == 3
    assert (visible(retriever), len(retriever)) == (set(), 3)


def test_front_matter_that_is_cut_off_or_broken_changes_nothing(retriever):
    whole = "---\ntitle: Pay\naccess: hr\n---\nx pay"
    write({"docs/hr/pay.md": whole})
    sync(retriever, "docs")
    cut = [whole[:end] for end in range(3, whole.rindex("---") + 3)]
    for text in [*cut, whole.replace("hr", "[hr"), whole.replace("hr\n---", "hr\n")]:
        write({"docs/hr/pay.md": text})
        assert "front matter" in sync(retriever).failed["docs/hr/pay.md"], text
        assert visible(retriever) == {"x open"}


@pytest.mark.parametrize("order", [1, -1])
def test_a_source_inside_another_has_the_metadata_of_both(retriever, order):
    for source, metadata in [("docs", STAFF | {"tenant": 1}), ("docs/hr", HR)][::order]:
        sync(retriever, source, metadata=metadata)
    sync(retriever, "docs", metadata=STAFF | {"tenant": 2})
    assert (visible(retriever), retriever.count({"tenant": 2})) == ({"x open"}, 2)


@pytest.mark.parametrize("event", ["forgotten", "deleted and restored", "renamed"])
def test_the_source_around_does_not_take_over_restricted_files(retriever, event):
    sync(retriever, "docs")
    sync(retriever, "docs/hr", metadata=HR)
    if event == "forgotten":
        assert forget(retriever, "docs/hr") == 1
    elif event == "renamed":
        os.rename("docs/hr", "docs/people")
        write({"docs/people/pay.md": "x more pay"})
        assert "forget" in sync(retriever).failed["docs/people/pay.md"]
        assert visible(retriever) == {"x open"}
        sync(retriever, "docs/people", metadata=HR)
    else:
        os.rename("docs/hr", "away")
        assert sync(retriever).removed == 1
        os.rename("away", "docs/hr")
    assert not sync(retriever).failed
    assert (visible(retriever), len(retriever)) == ({"x open"}, 2)


@pytest.mark.parametrize("outer", [None, STAFF])
@pytest.mark.parametrize(
    "command",
    [
        "mv docs/hr docs/hr-2024; mkdir docs/hr",
        "mv docs/hr docs/hr-2024; mkdir docs/hr; echo more >> docs/hr-2024/pay.md",
        "mv docs/hr/pay.md docs/wages.md",
        "mv docs/hr/pay.md docs/; echo more >> docs/pay.md",
        "mv docs/hr/pay.md docs/open.md",
        "cp docs/hr/pay.md docs/copy.txt",
        "cp -r docs/hr docs/copy; echo more >> docs/copy/pay.md",
        "(cat docs/hr/pay.md; echo) > docs/copy.md",
        "ln docs/hr/pay.md docs/hard.md",
        "echo secret new > docs/hr/new.md; cp docs/hr/new.md docs/copy.md",
        "cp docs/hr/pay.md docs/old.md; echo secret again > docs/hr/pay.md",
        "head -2 docs/hr/rows.csv > docs/some.csv",
    ],
)
def test_no_move_or_copy_drops_metadata(retriever, command, outer):
    write({"docs/hr/pay.md": "secret pay", "docs/hr/rows.csv": "text\nsecret 1\nsecret 2\n"})
    sync(retriever, "docs", metadata=outer)
    sync(retriever, "docs/hr", metadata=HR)
    subprocess.run(command, shell=True, check=True)
    for _ in range(2):
        assert "would drop its 'access'" in str(sync(retriever, "docs", metadata=outer).failed)
        assert visible(retriever) == {"x open"}


@pytest.mark.parametrize(("answer", "shown"), [(HR, {"x open"}), ({}, {"x open", "x pay"})])
def test_the_user_names_the_metadata_of_a_copy(retriever, answer, shown):
    sync(retriever, "docs")
    sync(retriever, "docs/hr", metadata=HR)
    shutil.copytree("docs/hr", "docs/copy")
    assert list(sync(retriever).failed) == ["docs/copy/pay.md"]
    assert sync(retriever, "docs/copy", metadata=answer).added == 1
    assert (sync(retriever).failed, visible(retriever)) == ({}, shown)


def test_a_text_that_returns_under_another_name_is_recognised(retriever):
    write({"other/a.md": "x other", "docs/hr/keep.md": "x keep"})
    sync(retriever, ["docs", "other"])
    sync(retriever, "docs/hr", metadata=HR)
    os.rename("docs/hr/pay.md", "other/b.md")
    assert sync(retriever, "docs").removed == 1
    assert list(sync(retriever, "other").failed) == ["other/b.md"]


def test_equal_files_in_places_with_their_own_metadata_are_no_failure(retriever):
    write({"docs/hr/copy.md": "x open", "a/terms.md": "x terms", "b/own.md": "x"})
    sync(retriever, "docs")
    sync(retriever, "docs/hr", metadata=HR)
    for tenant in "ab":
        sync(retriever, tenant, metadata={"tenant": tenant})
    shutil.copy("a/terms.md", "b")
    os.rename("docs/open.md", "docs/renamed.md")
    result = sync(retriever)
    assert (result.failed, result.added, result.removed) == ({}, 2, 1)


def test_a_switch_between_a_mapping_and_a_function_drops_no_key(retriever):
    sync(retriever, "docs", metadata=HR)
    assert not sync(retriever, "docs", metadata=lambda path: {"name": path.name}).failed
    assert retriever.count({**HR, "name": {"$exists": True}}) == 2
    write({"docs/new.md": "x new"})
    assert "all the same keys" in sync(retriever, "docs", metadata={"year": 1}).failed["docs"]
    assert not sync(retriever, "docs", metadata={"name": None}).failed
    assert retriever.count({**HR, "name": None, "year": 1}) == 3


def test_a_function_that_stops_giving_a_key_changes_nothing(retriever):
    sync(retriever, "docs", metadata=by_folder)
    assert len(sync(retriever, metadata=lambda path: {"year": 1}).failed) == 2
    assert visible(retriever) == {"x open"}
    assert not sync(retriever, metadata=lambda path: {"access": None}).failed
    assert len(visible(retriever)) == 2


def test_a_forgotten_source_can_be_synced_anew_without_its_metadata(retriever):
    sync(retriever, "docs", metadata=HR)
    forget(retriever, "docs")
    assert (sync(retriever, "docs").failed, len(visible(retriever))) == ({}, 2)


def test_a_write_during_a_sync_cannot_take_its_id(retriever):
    def meddle(*_):
        with pytest.raises(InputError, match="only a sync"):
            retriever.add({"id": "docs/open.md", "text": "mine"})

    assert sync(retriever, "docs", progress=meddle).added == 2


@pytest.mark.parametrize(
    ("base", "name", "content", "link"),
    [
        ("https://a.io/kb", "b c#.md", "# Fees\n\ny", "https://a.io/kb/b%20c%23.md#fees"),
        ("https://a.io/?path=", "s/a.py", "y = 1", "https://a.io/?path=s/a.py#L1"),
        ("https://a.io/kb/", "a.md", "---\nurl: /b/\n---\ny", "https://a.io/b/#L1-L4"),
        ("https://a.io/", "a.csv", "text,url\ny,https://b.io/1\n", "https://b.io/1"),
        ("https://a.io/", "a.csv", "text,url\ny,javascript:y\n", "https://a.io/a.csv"),
        (None, "a.md", "---\nurl: /b/\n---\ny", "docs/a.md#L1-L4"),
        (None, "a.csv", "text,source\ny,https://b.io/1\n", "https://b.io/1"),
    ],
)
def test_a_link_is_a_whole_url(retriever, base, name, content, link):
    sync(retriever, "docs", base_url=base)
    write({f"docs/{name}": content})
    sync(retriever)
    assert retriever.search("y", mode="sparse")[0].link == link


def test_the_command_gives_metadata_and_an_address(retriever, capsys):
    def index(*arguments):
        return cli.run(["index", "--index", "plain", "--model", "none", *arguments])

    values = ["--metadata", "access=hr", "--metadata", "access=legal", "--metadata", "floor=3"]
    assert index("docs", *values, "--base-url", "https://a.io") == 0
    assert index("--metadata", "access=") == 1
    with HybridRetriever("plain") as plain:
        wanted = {"access": ["hr", "legal"], "floor": 3, "url": "https://a.io/open.md"}
        assert plain.get("docs/open.md").metadata.items() >= wanted.items()
        assert index("--metadata", "none", "--base-url", "none") == 0
        assert plain.get("docs/open.md").metadata.keys() == {
            "source",
            "format",
            "folder",
            "modified",
        }
        sync(plain, metadata=by_folder)
        assert index() == 1
        assert "a function gave the metadata" in capsys.readouterr().err


def test_forgetting_a_moved_source_does_not_publish_it(retriever):
    write({"pay/a.md": "secret a"})
    sync(retriever, "pay", metadata=HR)
    sync(retriever, "docs")
    os.rename("pay", "docs/pay")
    forget(retriever, "pay")
    assert list(sync(retriever).failed) == ["docs/pay/a.md"]


def test_a_link_that_is_named_gets_the_metadata_of_the_source_around_it(retriever):
    write({"elsewhere/a.md": "secret a"})
    os.symlink("../elsewhere", "docs/link")
    sync(retriever, "docs", metadata=HR)
    assert sync(retriever, "docs/link").added == 1
    assert (visible(retriever), sync(retriever).notes) == (set(), {})
    assert forget(retriever, "docs/link") == 1


def test_a_renamed_restricted_folder_needs_one_answer(retriever):
    write({f"docs/hr/{n}.md": f"secret {n}" for n in range(15)})
    sync(retriever, "docs")
    sync(retriever, "docs/hr", metadata=HR)
    os.rename("docs/hr", "docs/people")
    assert len(sync(retriever).failed) == 16
    sync(retriever, "docs/people", metadata=HR)
    assert (sync(retriever).failed, len(retriever), visible(retriever)) == ({}, 17, {"x open"})


def test_one_restricted_record_holds_back_no_other(retriever):
    def rows(*ids):
        return lines(*({"id": id, "text": f"x {id}"} for id in ids))

    write({"docs/hr/a.jsonl": rows("h1", "h2"), "docs/b.jsonl": rows("1", "2", "3")})
    sync(retriever, "docs")
    sync(retriever, "docs/hr", metadata=HR)
    write({"docs/hr/a.jsonl": rows("h1"), "docs/b.jsonl": rows("1", "2", "4", "h2")})
    assert "record 'h2': a sync would drop" in sync(retriever).failed["docs/b.jsonl"]
    assert visible(retriever) == {"x open", "x 1", "x 2", "x 4"}


def test_a_folder_that_returns_under_another_name_shows_no_new_file(retriever):
    sync(retriever, "docs")
    sync(retriever, "docs/hr", metadata=HR)
    os.rename("docs/hr", "away")
    sync(retriever)
    os.rename("away", "docs/people")
    write({"docs/people/new.md": "secret new"})
    assert (len(sync(retriever).failed), visible(retriever)) == (2, {"x open"})


def test_a_file_that_is_moved_renamed_and_edited_is_told_by_its_words(retriever):
    write({"docs/hr/cases.md": "The secret case of the missing pay was closed in May."})
    sync(retriever, "docs")
    sync(retriever, "docs/hr", metadata=HR)
    os.remove("docs/hr/cases.md")
    write({"docs/a.md": "Draft: The secret case of the missing pay was closed in June."})
    write({"docs/b.md": "The canteen was closed for most of May."})
    for _ in range(2):
        assert list(sync(retriever).failed) == ["docs/a.md"]
    assert visible(retriever) == {"x open", "The canteen was closed for most of May."}


def test_a_renamed_folder_shows_no_file_however_many_are_new(retriever):
    sync(retriever, "docs")
    sync(retriever, "docs/hr", metadata=HR)
    write({f"docs/hr/{n}.md": f"secret {n}" for n in range(3)})
    os.rename("docs/hr", "docs/people")
    os.mkdir("docs/hr")
    for _ in range(2):
        assert (len(sync(retriever).failed), visible(retriever)) == (4, {"x open"})


@pytest.mark.parametrize(
    ("top", "nested"),
    [(HR, STAFF), ({"Access": "hr"}, STAFF), (HR, {"access": None}), ({"access": None}, HR)],
)
def test_a_nested_key_does_not_override_a_column(retriever, top, nested):
    write({"a.jsonl": lines({"id": "1", "text": "x", **top, "metadata": nested})})
    notes = sync(retriever, "a.jsonl").notes
    assert (visible(retriever), retriever.count(HR)) == (set(), 1)
    assert ("own_access" in str(notes)) == (nested != HR)
