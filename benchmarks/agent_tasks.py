"""Replay an agent's calls for each task, over MCP and in a shell, and count the answers' tokens.

    python -m benchmarks.agent_tasks FOLDER INDEX

FOLDER holds `flask`, `click` and `pdfs`, which docs/benchmarks.md describes. INDEX is theirs.
The tasks are model-labelled. A model wrote them before any search, and then chose each call.
"""

import argparse
import asyncio
import json
import shlex
import subprocess
from collections import defaultdict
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
    parser.add_argument("-k", type=int, help="hits for each search, in place of the default")
    given = parser.parse_args()
    server = mcp_server(HybridRetriever(given.index, create=False))
    encode = tiktoken.get_encoding("cl100k_base").encode

    def over_mcp(call: list) -> str:
        tool, arguments = call
        arguments = arguments | ({"k": given.k} if given.k and tool == "search" else {})
        return asyncio.run(server.call_tool(tool, arguments)).content[0].text

    def in_shell(command: str) -> str:
        done = subprocess.run(
            shlex.split(command), cwd=given.folder, stdin=subprocess.DEVNULL, capture_output=True
        )
        return done.stdout.decode(errors="replace")

    rows, sets = [], defaultdict(list)
    for task in map(json.loads, TASKS.read_text("utf-8").splitlines()):
        rows.append(row := [task["question"][:60]])
        sets[task["set"]].append(row)
        for side, run in [("mcp", over_mcp), ("shell", in_shell)]:
            answers = list(map(run, task[side]))
            is_solved = all(fact in "".join(answers) for fact in task["facts"])
            row += [is_solved, len(answers), sum(len(encode(each)) for each in answers)]
            if given.show:
                print(task["question"], *task[side], *answers, sep="\n", end="\n\n")
    rows += [[name, *map(sum, list(zip(*part, strict=True))[1:])] for name, part in sets.items()]
    print(text_table(["task", "MCP", "calls", "tokens", "shell", "calls", "tokens"], rows))
    tools = asyncio.run(server.list_tools())
    declared = json.dumps([[tool.name, tool.description, tool.input_schema] for tool in tools])
    print(f"The tools' names, descriptions and arguments take {len(encode(declared)):,} tokens.")


if __name__ == "__main__":
    main()
