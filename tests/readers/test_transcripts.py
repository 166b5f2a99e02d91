"""WebVTT and SRT."""

import pytest
from sample_documents import indexed

from hybrid_retriever.errors import InputError


def clock(second):
    return f"00:{second // 60:02}:{second % 60:02}.000"


def vtt(*cues, seconds=2):
    times = (f"{clock(n * seconds)} --> {clock((n + 1) * seconds)}" for n in range(len(cues)))
    return "WEBVTT\n\n" + "\n\n".join(map("{}\n{}".format, times, cues)) + "\n"


def speech(documents):
    return documents[0].text.partition("\n\n")[2]


@pytest.mark.parametrize(
    ("cues", "text"),
    [
        (["close the north", "quay &amp; <i>dock</i>"], "close the north quay & dock"),
        (
            ["<v Ada>No.</v>", "<v Ben>No.</v> <v Ada>Yes.", "<v Ada>Now."],
            "Ada: No.\n\nBen: No.\n\nAda: Yes. Now.",
        ),
        (["soak<00:00:01.500><c> it</c>", "soak it", "soak it\nthen weave"], "soak it then weave"),
        (["Go.", "Stop.", "Go."], "Go. Stop. Go."),
        (["# of boats is 3", "42"], "\\# of boats is 3 42"),
    ],
)
def test_the_text_is_the_speech_once(saved, cues, text):
    assert speech(saved("a.vtt", vtt(*cues))) == text


@pytest.mark.parametrize("name", ["a.srt", "a.txt"])
def test_srt_is_read_alike(saved, name):
    cues = [
        "\ufeff1\n00:00:01,000 --> 00:00:03,000\n{\\an8}If a < b, the\n<font color=red>fee</font>",
        "2\n00:00:03,000 --> 00:00:05,000\nis\n40",
    ]
    srt = "\n\n".join(cues).replace("\n", "\r\n")
    assert speech(saved(name, srt)) == "If a < b, the fee is 40"


def test_a_hits_place_is_its_time(saved):
    cues = [f"We now come to item number {n} on the agenda." for n in range(100)]
    cues[50] = "The dredger arrives on Friday."
    [hit] = indexed(saved("talk.vtt", vtt(*cues, seconds=5))).search("dredger")
    assert (hit.title, hit.headings, hit.link) == ("talk.vtt", ("00:04:00",), "talk.vtt#t=240")


def test_what_is_no_cue_is_named(saved, caplog):
    assert speech(saved("a.vtt", vtt("One.") + "\nNOTE a remark\n\nstray words\n")) == "One."
    assert "on the lines 8" in caplog.text
    with pytest.raises(InputError, match="not valid VTT"):
        saved("b.vtt", "Hello")
