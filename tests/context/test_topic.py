"""`Context.on_topic`, with the real models."""

import functools

import pytest
from conftest import WordEncoder

from hybrid_retriever import Document, HybridRetriever
from hybrid_retriever.errors import InputError
from hybrid_retriever.models.encoders import SHORT_NAMES
from hybrid_retriever.models.transformer import TransformerEncoder

BIKES = [
    "Oil the bicycle's chain every 300 km, and wipe off what is left over.",
    "Replace the brake pads when their grooves have worn away.",
    "Pump road tyres up to 6 bar. A soft tyre punctures easily.",
    "Set the saddle so that your knee is slightly bent at the bottom of the stroke.",
    "If the gears skip, turn the barrel adjuster on the rear derailleur.",
    "The motor's display shows E4021 when the battery is too cold to charge.",
]
BAKING = [
    "Let the rye dough rise overnight in a cool place.",
    "Bake a sourdough loaf for forty minutes at 230 degrees.",
]
COVERED = ["how often should I lubricate the chain?", "my bike won't stop properly", "E4021"]
STRAY = ["how long do I bake a loaf of bread?", "who won the battle of Hastings?", "zxqv blorf"]
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def documents(texts, shelf):
    return [
        Document(text, f"{shelf}{n}", metadata={"shelf": shelf}) for n, text in enumerate(texts)
    ]


@functools.cache
def encoder(name):
    return TransformerEncoder(SHORT_NAMES[name])


def index(*documents, name="english"):
    retriever = HybridRetriever(model=encoder(name), language="english")
    retriever.add(documents)
    return retriever


@pytest.fixture(scope="module")
def bikes():
    return index(*documents(BIKES, "bikes"))


@pytest.mark.parametrize("name", SHORT_NAMES)
def test_it_tells_another_subject_from_this_one(name):
    retriever = index(*documents(BIKES, "bikes"), name=name)
    above = {query for query in COVERED + STRAY if retriever.context(query).on_topic >= 0.5}
    assert above == set(COVERED)


def test_a_follow_up_is_on_topic_and_a_stray_question_in_the_same_chat_is_not(bikes):
    follow_up, earlier = "how often?", ["should I lubricate the bicycle's chain?"]
    assert bikes.context(follow_up).on_topic < 0.5
    assert bikes.context(follow_up, history=earlier).on_topic > 0.5
    assert bikes.context(follow_up, phrasings=earlier).on_topic > 0.5
    assert not any(bikes.context(each, history=earlier, min_on_topic=0.5).text for each in STRAY)


def test_below_the_floor_a_context_is_empty(bikes):
    stray = bikes.context(STRAY[0], min_on_topic=0.5)
    assert (stray.text, stray.sources) == ("", [])
    assert stray.on_topic == bikes.context(STRAY[0]).on_topic
    assert bikes.context(STRAY[0]).text
    assert bikes.context(COVERED[0], min_on_topic=0.5) == bikes.context(COVERED[0])


def test_it_sees_nothing_outside_the_filter(bikes):
    both = index(*documents(BIKES, "bikes"), *documents(BAKING, "baking"))
    assert both.context(STRAY[0]).on_topic > 0.5
    for query in COVERED + STRAY:
        expected = pytest.approx(bikes.context(query).on_topic)
        assert both.context(query, filter={"shelf": "bikes"}).on_topic == expected
        assert both.scoped({"shelf": "bikes"}).context(query).on_topic == expected
    assert both.context(STRAY[0], filter={"shelf": "none"}).on_topic == 0


@pytest.mark.parametrize(
    "options",
    [
        {"k": 1},
        {"max_tokens": 5},
        {"unit": "document"},
        {"weights": {"sparse": 9}},
        {"min_similarity": 0.99},
        {"phrasings": STRAY[0]},
    ],
)
def test_it_does_not_depend_on_what_is_returned(bikes, options):
    assert bikes.context(COVERED[1], **options).on_topic == bikes.context(COVERED[1]).on_topic


@pytest.mark.parametrize("query", ["", "?", "the", "what is this"])
def test_a_query_without_a_subject_is_not_on_topic(bikes, query):
    assert bikes.context(query).on_topic < 0.5


def test_where_it_was_not_fitted_it_is_none_and_a_floor_is_refused(bikes):
    prompted = HybridRetriever(model="english", query_prompt="Find: ")
    namesake = HybridRetriever(model=WordEncoder(SHORT_NAMES["english"]))
    namesake.add(BIKES)
    for retriever in (HybridRetriever(model=None), namesake, prompted):
        assert retriever.context(COVERED[0]).on_topic is None
        with pytest.raises(InputError, match="min_on_topic needs one of the models"):
            retriever.context(COVERED[0], min_on_topic=0.5)
    for options in ({"mode": "sparse"}, {"mode": "dense"}, {"weights": {"dense": 0}}):
        assert bikes.context(COVERED[0], **options).on_topic is None
        with pytest.raises(InputError, match="both legs"):
            bikes.context(COVERED[0], min_on_topic=0.5, **options)
    with pytest.raises(InputError, match="min_on_topic"):
        bikes.context(COVERED[0], min_on_topic=50)


def test_a_floor_drops_nothing_while_the_model_cannot_tell():
    waiting = index(*documents(BIKES, "bikes"))
    waiting.add(BAKING, wait=False)
    foreign = index("Цепь велосипеда нужно смазывать через каждые триста километров пути.")
    for retriever, query in ((waiting, STRAY[0]), (foreign, "как часто смазывать цепь?")):
        context = retriever.context(query, min_on_topic=0.5)
        assert context.on_topic is None and context.text
