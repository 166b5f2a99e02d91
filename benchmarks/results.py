"""Measurements, as JSON and as Markdown."""

import json
import platform
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from importlib.metadata import distributions
from pathlib import Path
from typing import NamedTuple

import psutil

from hybrid_retriever.parallel import cores

OURS = "hybrid-retriever"
LIBRARIES = {
    "bm25q",
    "bm25s",
    "faiss-cpu",
    "lancedb",
    "qdrant-edge-py",
    "sentence-transformers",
    "tantivy",
}


class Row(NamedTuple):
    """One system's cost in one case. Less is always better."""

    case: str
    system: str
    cost: float
    unit: str
    note: str = ""


@dataclass
class Results:
    corpus: str
    documents: int
    model: str
    embedded: int
    hardware: str
    sections: dict[str, list[Row]] = field(default_factory=dict)

    @classmethod
    def load(cls, file: Path) -> "Results":
        stored = json.loads(file.read_bytes())
        sections = {name: [Row(*r) for r in rows] for name, rows in stored.pop("sections").items()}
        return cls(**stored, sections=sections)

    def save(self, file: Path) -> None:
        file.write_text(json.dumps(asdict(self), indent=1))

    @property
    def rows(self) -> list[Row]:
        return [row for rows in self.sections.values() for row in rows]

    @property
    def title(self) -> str:
        return f"{self.corpus}, {self.documents:,} documents, {self.model.rpartition('/')[2]}"

    def heading(self) -> str:
        lines = [f"## {self.title}", self.hardware]
        if self.embedded < self.documents:
            lines.append(
                f"{self.embedded:,} documents were embedded. The other vectors are blends of "
                "those, all systems index the same ones, and each document is one passage."
            )
        return "\n\n".join(lines) + "\n"


def ratios(rows: Sequence[Row]) -> dict[Row, float]:
    """Each rival's cost over ours in the same case: above 1, we are ahead."""
    ours = {row.case: row.cost for row in rows if row.system == OURS}
    return {row: row.cost / ours[row.case] for row in rows if row.system != OURS}


def comparison(rows: Sequence[Row]) -> str:
    ratio = {row: f"{value:.2f}x" for row, value in ratios(rows).items()}
    return table(
        ["case", "system", "cost", "theirs / ours", "note"],
        ([r.case, r.system, f"{figure(r.cost)} {r.unit}", ratio.get(r, ""), r.note] for r in rows),
    )


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def hardware() -> str:
    processor = platform.processor() or platform.machine()
    if (file := Path("/proc/cpuinfo")).exists():
        facts = {
            name.strip(): value.strip()
            for name, _, value in (line.partition(":") for line in file.read_text().splitlines())
        }
        flags = facts.get("flags", "").split()
        features = [f for f in ("avx2", "avx512f", "avx512_vnni", "avx512_bf16") if f in flags]
        processor = f"{facts.get('model name', processor)} ({', '.join(features) or 'no AVX2'})"
    versions = sorted(
        {f"{d.name} {d.version}" for d in distributions() if d.name.replace("_", "-") in LIBRARIES}
    )
    return (
        f"{processor}, {cores()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB, "
        f"{platform.system()}, Python {platform.python_version()}; {', '.join(versions)}."
    )
