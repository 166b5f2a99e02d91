"""A query that is only a name in source code asks for that name's definition."""

import re

from hybrid_retriever.search.corpus import Corpus
from hybrid_retriever.search.request import Request
from hybrid_retriever.search.view import Candidate, Reach, per_document
from hybrid_retriever.sparse.query import parse_query
from hybrid_retriever.text.definitions import definition_mark

NAME = re.compile(
    r"[\s`]*(?:(?:def|class|fn|func|function|struct|interface|enum|trait|type) +)?"
    r"(?P<name>[\w$]+(?:(?:\.|::)[\w$]+)?)(?:\(\))?[\s`]*"
)
MOST_DEFINITIONS = 5  # a name that many classes have leaves room for other hits
DEFINITION_WEIGHT = 2  # times the legs' together, so that its last passes their first


def definitions_of(corpus: Corpus, query: str, request: Request) -> list[Candidate]:
    if not (request.runs("sparse") and (match := NAME.fullmatch(query))):
        return []
    mark = parse_query(corpus.analyzer, definition_mark(match["name"]))
    statistics = corpus.statistics(mark.terms)
    # A custom analyzer may cut the mark into pieces, which any number could match.
    if len(mark.terms) != 1 or not statistics.frequencies[0]:
        return []
    found = corpus.sparse(mark, statistics, request.ranking, Reach(MOST_DEFINITIONS))[
        :MOST_DEFINITIONS
    ]
    return list(per_document(found, 1 if request.unit == "document" else None))
