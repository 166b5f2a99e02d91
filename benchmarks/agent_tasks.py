"""Replay an agent's calls for each task, over MCP and in a shell, and count the answers' tokens.

    python -m benchmarks.agent_tasks FOLDER INDEX

FOLDER holds `flask` and `pdfs`, and INDEX is theirs; docs/benchmarks.md says what they are. The
tasks are model-labelled. A model wrote them before any search, and then chose each call.
"""

import argparse
import asyncio
import json
import shlex
import subprocess
from pathlib import Path

import tiktoken

from hybrid_retriever import HybridRetriever
from hybrid_retriever.integrations.mcp import mcp_server
from hybrid_retriever.text.display import text_table

TASKS = Path(__file__).with_suffix(".jsonl")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("index", type=Path)
    parser.add_argument("--show", action="store_true", help="print each answer")
    given = parser.parse_args()
    server = mcp_server(HybridRetriever(given.index, create=False))
    encode = tiktoken.get_encoding("cl100k_base").encode

    def over_mcp(call: list) -> str:
        return asyncio.run(server.call_tool(*call)).content[0].text

    def in_shell(command: str) -> str:
        done = subprocess.run(
            shlex.split(command), cwd=given.folder, stdin=subprocess.DEVNULL, capture_output=True
        )
        return done.stdout.decode(errors="replace")

    rows = []
    for task in map(json.loads, TASKS.read_text("utf-8").splitlines()):
        rows.append(row := [task["question"][:60]])
        for side, run in [("mcp", over_mcp), ("shell", in_shell)]:
            answers = list(map(run, task[side]))
            is_solved = all(fact in "".join(answers) for fact in task["facts"])
            row += [is_solved, len(answers), sum(len(encode(each)) for each in answers)]
            if given.show:
                print(task["question"], *task[side], *answers, sep="\n", end="\n\n")
    for name, part in [("the repository", rows[:12]), ("PDFs", rows[12:16])]:
        rows.append([name, *map(sum, list(zip(*part, strict=True))[1:])])
    print(text_table(["task", "MCP", "calls", "tokens", "shell", "calls", "tokens"], rows))
    tools = asyncio.run(server.list_tools())
    declared = json.dumps([[tool.name, tool.description, tool.input_schema] for tool in tools])
    print(f"The tools' names, descriptions and arguments take {len(encode(declared)):,} tokens.")


if __name__ == "__main__":
    main()
