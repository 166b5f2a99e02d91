"""WebVTT and SRT: the speech once, in sections that are headed by their time."""

import re
from collections.abc import Iterator

import webvtt

from hybrid_retriever.errors import InputError
from hybrid_retriever.readers.converters import markdown
from hybrid_retriever.readers.converters.markdown import Converted

SECTION_SECONDS = 60  # then a section ends with its sentence, or at the latest after twice as long
SENTENCE_END = tuple(".?!。？！")
SPEAKER = re.compile(r"<v(?:\.[^\s>]+)?\s+([^>]+)>")
PLACEMENT = re.compile(r"\{\\[^{}]*\}")  # such as {\an8}


def from_vtt(text: str, format: str = "vtt") -> Converted:
    try:
        captions = webvtt.from_string(text.lstrip(), format=format)
    except webvtt.WebVTTError as error:
        raise InputError(f"it is not valid {format.upper()} ({error!s:.200})") from None
    paragraphs: list[list[str]] = []
    last_speaker: str | None = None
    section, last_line = None, ""
    for second, speaker, line in _lines(captions):
        can_end = speaker != last_speaker or last_line.endswith(SENTENCE_END)
        if section is None or second - section >= SECTION_SECONDS * (1 if can_end else 2):
            section = second
            time = f"{second // 3600:02}:{second // 60 % 60:02}:{second % 60:02}"
            paragraphs.append([f"## {time} {{#t={second}}}"])
            last_speaker = None
        if speaker != last_speaker:
            paragraphs.append([f"{speaker}:"] if speaker else [])
            line = line if speaker else markdown.escaped(line)
        paragraphs[-1].append(line)
        last_speaker, last_line = speaker, line
    lines = ", ".join(str(issue.line) for issue in captions.parse_issues)
    notes = [f"what is no valid cue is left out, on the lines {lines:.200}"] if lines else []
    return Converted(markdown.paragraphs(*map(" ".join, paragraphs)), "", notes)


def from_srt(text: str) -> Converted:
    return from_vtt(text, "srt")


def _lines(captions: webvtt.WebVTT) -> Iterator[tuple[int, str, str]]:
    """The second, speaker and text of each. Automatic captions repeat a line as it scrolls up."""
    on_screen: list[tuple[str, str]] = []
    until = 0.0
    for caption in captions.captions:
        lines, speaker = [], ""
        for raw in SPEAKER.sub(lambda tag: f"\n{tag[0]}", caption.raw_text).splitlines():
            speaker = found[1].strip() if (found := SPEAKER.match(raw)) else speaker
            if line := markdown.one_line(PLACEMENT.sub("", webvtt.Caption(text=raw).text)):
                lines.append((speaker, line))
        start = caption.start_time.in_milliseconds() / 1000
        repeated = on_screen if start - until < 0.1 else []
        yield from ((int(start), *each) for each in lines if each not in repeated)
        on_screen, until = lines, caption.end_time.in_milliseconds() / 1000
