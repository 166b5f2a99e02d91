"""Each interface's way to do each feature. A job takes its round's number, and gives a result."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from benchmarks.processes import COMMAND, run, serving
from hybrid_retriever import Document, HybridRetriever, evaluate, tune
from hybrid_retriever.readers import read
from hybrid_retriever.sync import sync

os.environ.setdefault("HAYSTACK_TELEMETRY_ENABLED", "False")

Jobs = dict[str, Callable[[int], object]]

# With no model, or the encoder's time would hide the interface's.
INDEX_ALL = "index all, keywords only"
OCR = "read a scanned page"
HISTORY = "search with history"
K = 10
BOOK = "files/book.md"  # the one document with sections
SCOPE = {"source": {"$lt": "files/5"}}  # about half


@dataclass(frozen=True)
class Workspace:
    """Documents as a folder of files, their index, and a question for some of them."""

    root: Path
    model: str
    retriever: HybridRetriever
    documents: list[Document]
    questions: list[str]  # each is answered by the document at its place

    def fresh(self, interface: str, round: int) -> str:
        """A document's text that the index has not seen."""
        return f"{interface} {round}. {self.documents[round].text}"

    def word(self, round: int) -> str:
        return max(self.questions[round].split(), key=len)

    def history(self, interface: str, round: int) -> list[str]:
        """Two turns that have not been embedded."""
        return [f"{interface} {round}: {question}" for question in self.questions[-2:]]

    def link(self, round: int) -> str:
        return f"{BOOK}#section-{round}"

    def edit_file(self, interface: str, round: int) -> None:
        (self.root / "files" / "edited.txt").write_text(self.fresh(interface, round), "utf-8")


@contextmanager
def python(space: Workspace) -> Iterator[Jobs]:
    retriever, documents, questions = space.retriever, space.documents, space.questions
    answers = [document.id for document in documents[: len(questions)]]

    def index_all(round: int) -> int:
        with HybridRetriever(space.root / f"python-{round}", model=None) as new:
            return sync(new, [space.root / "files"]).added

    def sync_edit(round: int) -> int:
        space.edit_file("python", round)
        return sync(retriever).files_read

    def compact(round: int) -> bool:
        retriever.add(Document(space.fresh("compact", round), "compacted"))
        retriever.compact()
        return bool(retriever.info()["segments"])

    yield {
        "read text files": lambda _: list(read(space.root / "files")),
        "read one CSV": lambda _: list(read(space.root / "table.csv")),
        OCR: lambda _: list(read(space.root / "scan.pdf")),
        INDEX_ALL: index_all,
        "upsert one": lambda n: retriever.add(Document(space.fresh("python", n), f"new-{n}")).added,
        "delete one": lambda n: retriever.delete(f"new-{n}"),
        "sync, no change": lambda _: sync(retriever).files,
        "sync, one file changed": sync_edit,
        "list all": lambda _: list(retriever.ids()),
        "get": lambda n: retriever.get(answers[n]),
        "metadata keys": lambda _: retriever.metadata_keys(),
        "grep": lambda n: retriever.grep(space.word(n)).total,
        "outline": lambda _: retriever.outline(BOOK),
        "excerpt": lambda n: retriever.excerpt(space.link(n)),
        "search": lambda n: retriever.search(questions[n], K),
        HISTORY: lambda n: retriever.search(questions[n], K, history=space.history("python", n)),
        "search with typos": lambda n: retriever.search(questions[n].replace("e", "ee"), K),
        "search in a scope": lambda n: retriever.scoped(SCOPE).search(questions[n], K),
        "rerank": lambda n: retriever.search(questions[n], K, rerank=True),
        "context": lambda n: retriever.context(questions[n]).text,
        "explain": lambda n: str(retriever.explain(questions[n], answers[n])),
        "evaluate": lambda _: evaluate(retriever, questions, answers).means,
        "tune": lambda _: str(tune(retriever, questions, answers)),
        "compact": compact,
    }


@contextmanager
def command(space: Workspace) -> Iterator[Jobs]:
    root, questions = space.root, space.questions

    def call(name: str, *words: object, index: str = "index") -> str:
        return run(COMMAND, name, "--index", root / index, *words).stdout

    def sync_edit(round: int) -> str:
        space.edit_file("command", round)
        return call("index")

    def search_with_history(round: int) -> str:
        turns = [f"--history={turn}" for turn in space.history("command", round)]
        return call("search", *turns, "--", questions[round])

    def compact(round: int) -> str:
        space.retriever.add(Document(space.fresh("command", round), "compacted"))
        return call("compact")

    yield {
        OCR: lambda n: call("index", root / "scan.pdf", "--model", "none", index=f"scan-{n}"),
        INDEX_ALL: lambda n: call("index", root / "files", "--model", "none", index=f"command-{n}"),
        "sync, no change": lambda _: call("index"),
        "sync, one file changed": sync_edit,
        "list all": lambda _: call("list"),
        "get": lambda n: call("get", space.documents[n].id),
        "metadata keys": lambda _: call("list", "--keys"),
        "grep": lambda n: call("grep", "--", space.word(n)),
        "outline": lambda _: call("outline", BOOK),
        "excerpt": lambda n: call("excerpt", space.link(n)),
        "search": lambda n: call("search", "--", questions[n]),
        HISTORY: search_with_history,
        "rerank": lambda n: call("search", "--rerank", "--", questions[n]),
        "context": lambda n: call("context", "--", questions[n]),
        "explain": lambda n: call("explain", "--", questions[n], space.documents[n].id),
        "evaluate": lambda _: call("eval", root / "labels.csv"),
        "tune": lambda _: call("tune", root / "labels.csv"),
        "compact": compact,
    }


@contextmanager
def langchain(space: Workspace) -> Iterator[Jobs]:
    from hybrid_retriever.integrations.langchain import LangChainVectorStore

    store = LangChainVectorStore(retriever=space.retriever)

    def add(retriever: HybridRetriever, texts: dict[str, str]) -> None:
        LangChainVectorStore(retriever=retriever).add_texts(texts.values(), ids=list(texts))

    def search(query: str, **options: Any) -> object:
        return store.as_retriever(search_kwargs={"k": K, **options}).invoke(query)

    yield _adapter_jobs(space, "langchain", add, search, lambda id: store.delete([id]))


@contextmanager
def llama_index(space: Workspace) -> Iterator[Jobs]:
    from llama_index.core.schema import NodeRelationship, RelatedNodeInfo, TextNode

    from hybrid_retriever.integrations.llama_index import LlamaIndexRetriever

    def add(retriever: HybridRetriever, texts: dict[str, str]) -> None:
        source = NodeRelationship.SOURCE
        LlamaIndexRetriever(retriever).insert_nodes(
            TextNode(id_=id, text=text, relationships={source: RelatedNodeInfo(node_id=id)})
            for id, text in texts.items()
        )

    def search(query: str, **options: Any) -> object:
        return LlamaIndexRetriever(space.retriever, K, search_kwargs=options).retrieve(query)

    delete = LlamaIndexRetriever(space.retriever).delete_ref_doc
    yield _adapter_jobs(space, "llama-index", add, search, delete)


@contextmanager
def haystack(space: Workspace) -> Iterator[Jobs]:
    from haystack import Document as Chunk

    from hybrid_retriever.integrations.haystack import HaystackRetriever, HaystackWriter

    def add(retriever: HybridRetriever, texts: dict[str, str]) -> None:
        HaystackWriter(retriever).run([Chunk(id=id, content=text) for id, text in texts.items()])

    def search(query: str, **options: Any) -> object:
        component = HaystackRetriever(space.retriever, top_k=K, search_kwargs=options)
        return component.run(query)["documents"]

    yield _adapter_jobs(space, "haystack", add, search)


@contextmanager
def mcp(space: Workspace) -> Iterator[Jobs]:
    """Round trips over stdio to the `mcp` command, which is read-only."""
    from anyio.from_thread import start_blocking_portal
    from mcp import Client, StdioServerParameters

    words = ["mcp", "--index", str(space.root / "index")]
    server = StdioServerParameters(command=str(COMMAND), args=words, env=dict(os.environ))
    with start_blocking_portal() as loop, loop.wrap_async_context_manager(Client(server)) as client:

        def call(tool: str, field: str, **arguments: object) -> object:
            result = loop.call(client.call_tool, tool, arguments)
            return not result.is_error and result.structured_content[field]

        yield {
            "list all": lambda _: call("list", "ids", prefix="files/"),
            "get": lambda n: call("get", "text", id=space.documents[n].id),
            "metadata keys": lambda _: call("describe", "keys"),
            "grep": lambda n: call("grep", "total", pattern=space.word(n)),
            "outline": lambda _: call("outline", "sections", id=BOOK),
            "excerpt": lambda n: call("get", "text", id=space.link(n)),
            "search": lambda n: call("search", "hits", query=space.questions[n], k=K),
            "context": lambda n: call("context", "text", query=space.questions[n]),
        }


@contextmanager
def service(space: Workspace) -> Iterator[Jobs]:
    """Round trips on loopback to the `serve` command, over one connection."""
    questions, words = space.questions, ["--index", str(space.root / "index"), "--writable"]
    with serving(*words) as port, closing(HTTPConnection("127.0.0.1", port)) as connection:

        def call(route: str, field: str, **body: object) -> object:
            connection.request(
                "POST", route, json.dumps(body), {"Content-Type": "application/json"}
            )
            return json.load(connection.getresponse()).get(field)

        def upsert(round: int) -> object:
            document = {"id": f"served-{round}", "text": space.fresh("service", round)}
            return call("/add", "added", documents=[document])

        yield {
            "upsert one": upsert,
            "delete one": lambda n: call("/delete", "deleted", ids=[f"served-{n}"]),
            "list all": lambda _: call("/ids", "ids"),
            "get": lambda n: call("/get", "text", id=space.documents[n].id),
            "grep": lambda n: call("/grep", "total", pattern=space.word(n)),
            "outline": lambda _: call("/outline", "sections", id=BOOK),
            "excerpt": lambda n: call("/excerpt", "text", link=space.link(n)),
            "search": lambda n: call("/search", "hits", query=questions[n], k=K),
            HISTORY: lambda n: call(
                "/search", "hits", query=questions[n], k=K, history=space.history("service", n)
            ),
            "context": lambda n: call("/context", "text", query=questions[n]),
            "explain": lambda n: call(
                "/explain", "summary", query=questions[n], id=space.documents[n].id
            ),
        }


def _adapter_jobs(
    space: Workspace,
    name: str,
    add: Callable[[HybridRetriever, dict[str, str]], None],
    search: Callable[..., object],
    delete: Callable[[str], object] | None = None,
) -> Jobs:
    def index_all(round: int) -> int:
        with HybridRetriever(space.root / f"{name}-{round}", model=None) as new:
            add(new, {document.id: document.text for document in space.documents})
            return len(new)

    def change(write: Callable[[str], object], round: int) -> bool:
        before = len(space.retriever)
        write(f"{name}-{round}")
        return len(space.retriever) != before

    def upsert(id: str) -> None:
        add(space.retriever, {id: space.fresh(id, 0)})

    return {
        INDEX_ALL: index_all,
        "upsert one": partial(change, upsert),
        **({"delete one": partial(change, delete)} if delete else {}),
        "search": lambda n: search(space.questions[n]),
        HISTORY: lambda n: search(space.questions[n], history=space.history(name, n)),
        "rerank": lambda n: search(space.questions[n], rerank=True),
    }
