"""A new index chooses its model and language by its first documents, and reviews that later."""

import dataclasses
import logging
import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from hybrid_retriever.dense.vectors import unit_vector
from hybrid_retriever.documents import AddResult
from hybrid_retriever.errors import InputError
from hybrid_retriever.models.encoders import SHORT_NAMES, Embedder
from hybrid_retriever.settings import DEFAULT_MODEL, Choice, Recipe, Settings
from hybrid_retriever.store.records import Record, to_record
from hybrid_retriever.text.language_detection import (
    SAMPLE_CHARACTERS,
    language_shares,
    sample_evenly,
    stemmed_languages,
)

log = logging.getLogger(__name__)

MULTILINGUAL_MODEL = SHORT_NAMES["multilingual"]
# A language counts above this share. About here, what the multilingual model gains on the foreign
# text outweighs what it loses on the English.
LEAST_SHARE = 0.15
FIRST_BATCHES = 4  # of a stream, which wait in memory for the choice
SAMPLE_DOCUMENTS = 256
LARGEST_SAMPLE = 10_000  # documents read of one that the user gives
REVIEW_GROWTH = 1.1  # an index is looked at again each time that it grows by this factor
CLEAR_LEAD = 1.5  # of another language over the index's own; less may be the sample's luck
# The multilingual model's vector for a text's start has a cosine of over 0.9 with its vector for
# the whole, and of about 0.5 to 0.6 with the English model's.
SAME_MODEL_COSINE = 0.7

Batches = Iterator[list[Record]]


class ModelSelector:
    """Selects for one retriever. It stores nothing: the first commit does."""

    def __init__(self) -> None:
        self.sample: Iterable[Any] | None = None  # of a load that takes several adds
        self.loaded = AddResult()  # by those adds, so far
        self.has_given_vectors = False  # `embed` has returned some, so the model must not change

    def count(self, written: AddResult) -> AddResult:
        self.loaded = AddResult(*map(operator.add, self.loaded, written))
        return written

    def select(self, settings: Settings, items: Any, stream: Batches) -> tuple[Settings, Batches]:
        """The settings for adding `items`, and their `stream` from its start."""
        head = list(islice(stream, FIRST_BATCHES)) if settings.choice.undecided else []
        if not head:
            return settings, stream
        first = list(chain(*head))
        if self.sample is not None:
            sample = _sample_records(self.sample)
        else:  # a list, unlike a stream, can be looked at from end to end
            sample = _sample_records(items) if isinstance(items, list | tuple) else []
        brings_vectors = any(record.embedding for record in chain(first, sample))
        choice = settings.choice.without(["model"]) if brings_vectors else settings.choice
        free = choice.without(["model"]) if self.has_given_vectors else choice
        recipe = _choose(settings.recipe, free.undecided, sample or first)
        decided = dataclasses.replace(settings, recipe=recipe, choice=Choice([], choice.undecided))
        return decided, chain(head, stream)


def warn_overruled() -> None:
    log.warning(
        "Another writer has set this index's model and language first, so its choice is used."
    )


def is_due_for_review(settings: Settings, documents: int, written: AddResult) -> bool:
    """Whether to check the choice again. It is seldom, so that an upsert stays cheap."""
    if not (settings.choice.chosen and documents) or settings.choice.is_outgrown:
        return False
    before = documents - written.added
    if (before - written.updated) * REVIEW_GROWTH < documents:
        return True
    return int(math.log(before, REVIEW_GROWTH)) < int(math.log(documents, REVIEW_GROWTH))


def warn_if_unfit(settings: Settings, stored: Sequence[Record], remedy: str) -> bool:
    """Warn if `stored`, a sample of the index, calls for another choice. Says whether it did."""
    shares, recipe = _language_shares(stored), settings.recipe
    best = _best_options(shares)
    unstemmed = sum(share for name, share in shares.items() if name not in stemmed_languages())
    own = shares.get(recipe.language, 0) if recipe.language else unstemmed
    lead = shares.get(best["language"], 0) - CLEAR_LEAD * own
    is_unfit = {"model": recipe.model == DEFAULT_MODEL != best["model"], "language": lead > 0}
    if not any(is_unfit[name] for name in settings.choice.chosen):
        return False
    chosen = {name: best[name] for name in settings.choice.chosen}
    if not is_unfit["model"]:
        chosen.pop("model", None)
    better = {name: value for name, value in chosen.items() if value != getattr(recipe, name)}
    message = f"{_describe(shares)}. What this index chose no longer fits; {remedy} with {{}}."
    _log_options(logging.WARNING, message, better)
    return True


def check_own_vectors(settings: Settings, embedder: Embedder, records: Sequence[Record]) -> None:
    """Refuse the default model's vectors if the index chose another model of the same dimension."""
    if "model" not in settings.choice.chosen or settings.recipe.model == DEFAULT_MODEL:
        return
    if record := next((each for each in records if each.embedding and each.text.strip()), None):
        [made] = embedder.embed([record.text[:SAMPLE_CHARACTERS]], settings.space, queries=False)
        name = f"the embedding of {record.id!r}"
        if made @ unit_vector(name, record.vector(), len(made)) < SAME_MODEL_COSINE:
            raise InputError(
                f"{name} is not from {settings.recipe.model}, which this index chose for its "
                "documents; leave it out, or build the index with model= set to its model"
            )


def _choose(recipe: Recipe, names: Sequence[str], records: Sequence[Record]) -> Recipe:
    if not names:
        return recipe
    if recipe.language in ("english", None):
        shares = _language_shares(records)
        best, reason = _best_options(shares), _describe(shares)
    else:
        best, reason = {"model": MULTILINGUAL_MODEL}, f"The language is {recipe.language.title()}"
    chosen = {name: best[name] for name in names}
    changed = dataclasses.replace(recipe, **chosen)
    # By default Python shows only warnings, and the usual choice needs no notice.
    level = logging.INFO if changed == recipe else logging.WARNING
    _log_options(level, f"{reason}, so this index takes {{}}.", chosen)
    return changed


def _sample_records(items: Iterable[Any]) -> list[Record]:
    listed = items if isinstance(items, list | tuple) else list(islice(items, LARGEST_SAMPLE))
    records = []
    for item in sample_evenly(listed, SAMPLE_DOCUMENTS):
        with suppress(InputError):  # the add reports it, by its position
            records.append(to_record(item)[0])
    return records


def _language_shares(records: Sequence[Record]) -> dict[str, float]:
    some = sample_evenly(records, SAMPLE_DOCUMENTS)
    return language_shares((f"{record.title}\n{record.text}" for record in some), LEAST_SHARE)


def _best_options(shares: Mapping[str, float]) -> dict[str, Any]:
    """A mixed collection gets the stemmer of its commonest language that has one."""
    if sum(shares.values()) - shares.get("english", 0) <= LEAST_SHARE:
        return {"model": DEFAULT_MODEL, "language": "english"}
    common = (name for name, share in shares.items() if share > LEAST_SHARE * sum(shares.values()))
    language = next((name for name in common if name in stemmed_languages()), None)
    return {"model": MULTILINGUAL_MODEL, "language": language}


def _describe(shares: Mapping[str, float]) -> str:
    total = sum(shares.values())
    if total - shares.get("english", 0) <= LEAST_SHARE:
        return "No language but English stands out in the documents"
    commonest = list(shares.items())[:3]
    parts = (f"{share / total:.0%} {name.title()}" for name, share in commonest)
    return f"The documents are {', '.join(parts)}"


def _log_options(level: int, message: str, options: Mapping[str, str | None]) -> None:
    """Log `message`, with `options` as Python and as the command write them."""
    names: dict[str | None, str] = {full: short for short, full in SHORT_NAMES.items()}
    short = {name: names.get(value, value) for name, value in options.items()}
    in_python = ", ".join(f"{name}={value!r}" for name, value in short.items())
    in_command = " ".join(f"--{name} {value or 'none'}" for name, value in short.items())
    log.log(level, message.format(in_python), extra={"in_command": message.format(in_command)})
