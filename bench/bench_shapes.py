"""Times one layer's attention on the shapes that people run, and prints the worst cells first.

A cell is a shape, a batch, a depth and a cache type. kvskim's library, stock's ggml and a peer's
take turns on the same made-up rows. A cell's score is its lowest speed over a target's, so 1 or
more meets them all.
"""

import argparse
import itertools
import json
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from served_shapes import served_report

BUILD = Path(__file__).resolve().parent.parent / "build"
BATCHES = ["1", "4", "16", "512", "4x1"]
CHUNK, LONG = 512, 8192
# A cell with more arithmetic than this is timed on a part of its heads.
MOST_FLOPS, MOST_RIVAL_FLOPS, MOST_LANES = 4e10, 1.5e10, 4096
Times = dict[str, float]


@dataclass(frozen=True)
class Shape:
    query_heads: int
    heads: int
    key_width: int
    value_width: int
    window: int = 0
    sinks: bool = False


SHAPES = {
    "qwen3.5": Shape(16, 2, 256, 256),
    "gemma4": Shape(8, 1, 512, 512),
    "gemma4-window": Shape(8, 4, 256, 256, window=1024),
    "gpt-oss": Shape(64, 8, 64, 64, sinks=True),
    "llama3": Shape(32, 8, 128, 128),
    "phi": Shape(32, 32, 96, 96),
    "mla16": Shape(16, 1, 576, 512),
    "mla128": Shape(128, 1, 576, 512),
}


@dataclass(frozen=True)
class Cell:
    shape: str
    batch: str  # queries, or "4x1" for four requests of one query
    depth: int
    cache: str

    @property
    def queries(self) -> int:
        return int(self.batch.rpartition("x")[2])

    @property
    def sequences(self) -> int:
        return int(self.batch.rpartition("x")[0] or 1)

    @property
    def rows(self) -> int:
        """Before the queries. llama.cpp's cache for a window holds that and a chunk."""
        window = SHAPES[self.shape].window
        return min(self.depth, window + CHUNK - self.queries) if window else self.depth

    @property
    def lossy(self) -> str:
        """The policy that is held to the targets. auto leaves MLA exact."""
        shape = SHAPES[self.shape]
        return "pack" if shape.key_width != shape.value_width and self.cache == "f16" else "auto"


def part_of(cell: Cell, is_rival: bool) -> str:
    """KV heads cost alike. So do ggml's query heads, and our queries once they fill the GEMMs."""
    shape = SHAPES[cell.shape]
    heads, group, queries = shape.heads, shape.query_heads // shape.heads, cell.queries
    lane = 2 * (shape.key_width + shape.value_width) * (cell.rows + queries) * cell.sequences
    while heads * group * queries * lane > (MOST_RIVAL_FLOPS if is_rival else MOST_FLOPS):
        if heads > 1 and heads * group > 2:
            heads //= 2
        elif is_rival and group > 2:
            group //= 2
        elif not is_rival and group * queries > MOST_LANES:
            queries //= 2
        else:
            break
    return f"{heads} {group} {queries}"


def runners_of(cell: Cell, options: argparse.Namespace) -> dict[str, tuple[Path, str]]:
    policies = options.policy or ["dense", cell.lossy]
    runners = {policy: (options.library, policy) for policy in policies}
    if options.other:
        runners |= {f"other {policy}": (options.other, policy) for policy in policies}
    if options.stock:
        runners["stock on"] = options.stock, "on"
    if options.stock and cell.cache == "f16":  # quantised values need flash attention
        runners["stock off"] = options.stock, "off"
    if options.peer:
        runners["peer"] = options.peer, "on"
    return runners


def time_cell(cell: Cell, options: argparse.Namespace) -> Times:
    """Milliseconds."""
    shape, runners = SHAPES[cell.shape], runners_of(cell, options)
    numbers = [
        *(shape.heads, shape.query_heads // shape.heads, cell.queries),
        *(shape.key_width, shape.value_width, shape.window, int(shape.sinks)),
        *(cell.sequences, cell.rows, int(cell.cache == "q8_0")),
        *(options.cores, options.spread, options.sink, options.seconds),
    ]
    command: list[str | Path] = [BUILD / "bin" / "time_cell", " ".join(map(str, numbers))]
    for library, setting in runners.values():
        command += [library, setting, part_of(cell, setting in ("on", "off"))]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode:
        sys.exit(f"could not time {cell}")
    return {
        name: float(f"{1e3 * float(seconds):.4g}")
        for name, seconds in zip(runners, done.stdout.split(), strict=True)
    }


def best(times: Times, *prefixes: str) -> float:
    return min((own for name, own in times.items() if name.startswith(prefixes)), default=0)


def margins(cell: Cell, results: dict[Cell, Times]) -> Iterator[tuple[float, str]]:
    """For each target whose runners were timed, our speed over the speed that it asks for."""
    times = results[cell]
    targets = [
        ("dense", "stock", best(times, "stock")),
        (cell.lossy, "dense", 1.03 * best(times, "dense")),
    ]
    if cell.cache == "q8_0" and cell.queries == 1:
        targets.append(("dense", "peer", best(times, "peer")))
    if cell.cache == "f16" and cell.depth >= LONG and not SHAPES[cell.shape].window:
        quantised = results.get(Cell(cell.shape, cell.batch, cell.depth, "q8_0"), {})
        rivals = filter(None, (best(own, "stock", "peer") for own in (times, quantised)))
        targets.append((cell.lossy, "2x the best rival", min(rivals, default=0) / 2))
    for policy, rival, limit in targets:
        if limit and policy in times:
            yield limit / times[policy], f"{policy} against {rival}"


def report_of(results: dict[Cell, Times]) -> list[dict[str, Any]]:
    report = [
        asdict(cell)
        | {
            "ms": times,
            "margins": {target: round(margin, 3) for margin, target in margins(cell, results)},
        }
        for cell, times in results.items()
    ]
    return sorted(report, key=lambda own: min(own["margins"].values(), default=1))


def line_of(own: dict[str, Any]) -> str:
    target = min(own["margins"], key=own["margins"].get, default=None)
    score = f"{own['margins'][target]:5.2f} {target:31}" if target else ""
    times = ", ".join(f"{name} {ms:g}" for name, ms in own["ms"].items())
    return f"{own['shape']:13} {own['batch']:>3} {own['depth']:5} {own['cache']:4} {score} {times}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--shape", nargs="+", default=list(SHAPES), choices=SHAPES)
    add("--batch", nargs="+", default=BATCHES, help="queries, or 4x1 for four requests of one")
    add("--depth", nargs="+", default=[256, 8192, 32768], type=int, help="256 or more")
    add("--cache", nargs="+", default=["f16", "q8_0"], choices=["f16", "q8_0"])
    add("--policy", nargs="+", help="in place of dense and auto; one that evicts takes --batch 1")
    add("--library", type=Path, default=BUILD / "lib" / "libkvskim.so")
    add("--other", type=Path, help="another build's libkvskim.so, for the same policies")
    add("--stock", help="llama.cpp's libggml-cpu.so; leave it empty to go without")
    add("--peer", type=Path, help="a fork's ggml library, such as ik_llama.cpp's libggml.so")
    add("--spread", type=float, default=0.5, help="of the logits; the default is flat attention")
    add("--sink", type=float, default=0, help="the first token's logit")
    add("--cores", type=int, default=0, help="model this many: a phase takes its slowest task")
    add("--seconds", type=float, default=0.08, help="of turns, for each runner in each cell")
    add("--served", action="store_true", help="time three small models in llama-server instead")
    add("--json", action="store_true")
    options = parser.parse_args()
    if options.served:
        print(json.dumps(served_report(), indent=None if options.json else 1))
        return
    cells = itertools.product(options.shape, options.batch, options.depth, options.cache)
    results: dict[Cell, Times] = {}
    for cell in itertools.starmap(Cell, cells):
        if not (SHAPES[cell.shape].window and cell.depth > LONG and LONG in options.depth):
            results[cell] = time_cell(cell, options)
    report = report_of(results)
    print(json.dumps(report) if options.json else "\n".join(map(line_of, report)))


if __name__ == "__main__":
    main()
