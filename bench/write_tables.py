"""Fills in the docs' tables from bench/results.

What stands between `<!-- KIND NAME... -->` and `<!-- end -->` is replaced by a table of that kind,
made from the reports that record.py saved under those names, and by their commands.
"""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
MARKED = re.compile(r"^(<!-- (?!end)([\w -]+) -->\n).*?^(<!-- end -->)", re.MULTILINE | re.DOTALL)
Rows = list[list[str]]
PEER = "ik_llama-server"
BUILDS = {"stock": "stock", PEER: "ik_llama.cpp", "dense": "`dense`", "auto": "`auto`"}
TITLES = {"wait": "The prompt", "token": "A token", "memory": "Memory"}
UNITS = {"wait": ("s", 1), "token": ("ms", 1e3), "memory": ("MB", 1e-6)}


def load(name: str) -> Any:
    return json.loads((ROOT / "bench" / "results" / f"{name}.json").read_text())


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"


def kept(interval: Any) -> str:
    return (
        f"{round(interval['mean'] * interval['count'])} of {interval['count']}"
        if interval and interval["count"]
        else ""
    )


def nats(interval: Any) -> str:
    mean = interval["mean"]
    if mean is None:
        return ""
    digits = 4 if mean < 0.1 else 2
    return f"{round(mean, digits) or 0:.{digits}f}"  # with no sign on a zero


def ratio(slower: float | None, faster: float | None) -> str:
    return f"{slower / faster:.2f}x" if slower and faster else ""


def name_of(runner: Any) -> str:
    return f"`{runner['policy']}`" if " " not in runner["policy"] else str(runner["policy"])


def is_control(runner: Any, report: Any) -> bool:
    return bool(runner["policy"] == f"{report['cache_type']} cache")


def subject(report: Any) -> str:
    model = re.sub(r"(-Q\w+)?(\.gguf)?$", "", report["model"])
    return f"{model}, {report['length'] // 1024}k"


def gate_rows(reports: list[Any]) -> Iterator[list[str]]:
    heading = ["Verdict", "Answers kept", "KL on prose", "KL on answers", "Bytes read"]
    yield ["Model, tokens", "Policy", *heading]
    for report in reports:
        for number, own in enumerate(report["policies"]):
            yield [
                "" if number else subject(report),
                "Exact, as a control" if is_control(own, report) else name_of(own),
                own["verdict"].replace("-", " ").capitalize(),
                kept(own["kept"]),
                nats(own["kl"]),
                nats(own["answer_kl_above_stock"]),
                percent(own["share_read"]),
            ]


def answer_rows(reports: list[Any]) -> Iterator[list[str]]:
    yield ["Model, tokens", "Policy", "Answers kept", "KL on answers", "Bytes read"]
    for report in reports:
        for number, own in enumerate(report["policies"]):
            yield [
                "" if number else f"{subject(report)}, {report['host']}",
                name_of(own),
                kept(own["kept"]),
                nats(own["answer_kl_above_stock"]),
                percent(own["share_read"]),
            ]


def shape_rows(reports: list[Any]) -> Iterator[list[str]]:
    """For each shape, the least of a ratio over the cells that a column covers."""
    (cells,) = reports

    def least(shape: str, rival: str, factor: float, **wanted: object) -> str:
        speeds = [
            factor * margin
            for cell in cells
            if cell["shape"] == shape and wanted.items() <= cell.items()
            for target, margin in cell["margins"].items()
            if target.endswith(rival)
        ]
        return ratio(min(speeds, default=None), 1)

    yield [
        "Shape",
        "`dense` over stock",
        "Its q8_0 steps over ik_llama.cpp's",
        "`auto` over the best peer from 8k: a step",
        *("4 queries", "16", "512", "4 requests"),
        "`auto` over `dense` at 256",
        "At 8k in q8_0",
    ]
    for shape in sorted({cell["shape"] for cell in cells}):
        yield [
            shape,
            least(shape, "stock", 1),
            least(shape, "peer", 1),
            *(least(shape, "rival", 2, batch=own) for own in ("1", "4", "16", "512", "4x1")),
            least(shape, "dense", 1 / 1.03, depth=256),
            least(shape, "dense", 1 / 1.03, depth=8192, cache="q8_0"),
        ]


def served_rows(reports: list[Any]) -> Iterator[list[str]]:
    yield ["Speed over stock's", "Prefill", "Decode"]
    for model in reports[0]:
        for policy in ("dense", model["policy"]):
            yield [
                f"{model['shape'].removeprefix('timed-')}, `{policy}`",
                *(
                    ratio(min(own["stock on"], own["stock off"]), own[policy])
                    for own in model["ms"].values()
                ),
            ]


def speeds(cells: list[Any], **wanted: object) -> list[str]:
    """Of the prompt and of a step, each for every dtype in turn."""
    found = [cell for cell in cells if wanted.items() <= cell.items()]
    return [
        ", ".join(f"{cell[part]:.2f}" for cell in found) for part in ("prompt_speed", "step_speed")
    ]


def generate_rows(reports: list[Any]) -> Iterator[list[str]]:
    cells = [cell for report in reports for cell in report]
    yield ["", "32 tokens: prompt", "Step", "8k: prompt", "Step", "8k, `auto`: prompt", "Step"]
    for host, model in dict.fromkeys((cell["host"], cell["model"]) for cell in cells):
        yield [
            f"{host}, {model.rpartition('/')[2]}",
            *(
                figure
                for tokens, setting in ((32, "dense"), (8192, "dense"), (8192, "auto"))
                for figure in speeds(cells, host=host, model=model, tokens=tokens, setting=setting)
            ),
        ]


def setting_rows(reports: list[Any]) -> Iterator[list[str]]:
    yield ["", "Prompt", "Step"]
    for cells in reports:
        for setting in dict.fromkeys(own["setting"] for own in cells if own["setting"] != "stock"):
            name = f"{cells[0]['host']}, {cells[0]['model']}, `{setting}`"
            yield [name, *speeds(cells, setting=setting)]


def best(report: Any, build: str, figure: str, restarted: bool = False) -> dict[int, float]:
    """Of a prompt's benchmark: at each length, the least among a build's settings."""
    found: dict[int, float] = {}
    for point in report["points"]:
        is_wanted = point["build"] == build and (point["options"] == "restarted") == restarted
        if is_wanted and (value := point.get(figure)) is not None:
            found[point["tokens"]] = min(value, found.get(point["tokens"], value))
    return found


def shown(value: float | None, figure: str) -> str:
    if value is None:
        return ""
    scaled = value * UNITS[figure][1]
    return f"{scaled:,.{int(scaled < 10)}f} {UNITS[figure][0]}"


def headline_rows(reports: list[Any]) -> Iterator[list[str]]:
    prompt, gate = reports

    def figures(build: str, restarted: bool = False) -> list[str]:
        found = {figure: best(prompt, build, figure, restarted) for figure in UNITS}
        return [shown(own[max(own)], figure) for figure, own in found.items()]

    judged = f"Lossy: {kept(gate['policies'][0]['kept'])} at up to {gate['length'] // 1024}k"
    judged += " tokens, [near ties](docs/eval.md#the-quality-gate) aside"
    yield ["", "Prompt", "A token", "Memory", "Right answers kept"]
    yield ["Stock llama.cpp", *figures("stock"), ""]
    yield ["ik_llama.cpp, with an 8-bit cache", *figures(PEER), ""]
    yield ["kvskim's default", *figures("dense"), "Exact attention"]
    yield ["`-p auto`, with a cache *packed* in about 4 bits", *figures("auto"), judged]
    yield ["The same with `--cache-dir`, after a restart", *figures("auto", True), "Not measured"]


def prompt_rows(reports: list[Any]) -> Iterator[list[str]]:
    (report,) = reports
    lengths = [own for own in best(report, "stock", "wait") if own.bit_length() % 2 == 0]
    yield ["Tokens", *(f"{own:,}" for own in lengths), "Restarted"]
    for figure, title in TITLES.items():
        for number, (build, name) in enumerate(BUILDS.items()):
            found, restarted = best(report, build, figure), best(report, build, figure, True)
            values = [*map(found.get, lengths), min(restarted.values(), default=None)]
            label = f"**{title}**: {name}" if number == 0 else name
            yield [label, *(shown(value, figure) for value in values)]


def gain_rows(reports: list[Any]) -> Iterator[list[str]]:
    """Each build adds one thing to the last, at the longest length that all of them read."""
    (report,) = reports
    builds = ["stock", "attention alone", "dense", "auto"]
    length = max(best(report, "attention alone", "wait"))
    waits = [best(report, build, "wait")[length] for build in builds]
    yield ["Gain", "Exact attention", "The weights' products", "`auto`", "Together"]
    gains = [*map(ratio, waits, waits[1:]), ratio(waits[0], waits[-1])]
    yield [f"A prompt of {length:,}", *gains]


def long_rows(reports: list[Any]) -> Iterator[list[str]]:
    (report,) = reports
    yield [
        subject(report),
        "Prompt",
        "Restarted",
        "A token",
        "Cache",
        "KL on prose",
        "Answers kept",
    ]
    for own in (report["stock"], report["dense"], *report["policies"]):
        yield [
            "Stock" if own is report["stock"] else name_of(own),
            shown(own["wait"], "wait"),
            shown(own["wait_restarted"], "wait"),
            shown(own["ms_per_token"] / 1e3, "token"),
            shown(own["bytes_resident"], "memory"),
            *(["", ""] if own is report["dense"] else [nats(own["kl"]), kept(own["kept"])]),
        ]


KINDS: dict[str, Callable[[list[Any]], Iterator[list[str]]]] = {
    "table": lambda reports: iter(reports[0]),
    "gate": gate_rows,
    "answers": answer_rows,
    "shapes": shape_rows,
    "served": served_rows,
    "generate": generate_rows,
    "settings": setting_rows,
    "headline": headline_rows,
    "prompt": prompt_rows,
    "gains": gain_rows,
    "long": long_rows,
}


def markdown(rows: Rows) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in rows]
    lines.insert(1, "|" + "---|" * len(rows[0]))
    return "\n".join(lines).replace("|  |", "| |").replace("|  |", "| |")


def section(kind: str, *names: str) -> str:
    results = list(map(load, names))
    rows = list(KINDS[kind]([own["report"] for own in results]))
    if kind in ("headline", "gains"):  # their commands stand under other tables
        return f"{markdown(rows)}\n"
    commands = "".join(f"    {own['command']}    # {own['cpu']}\n" for own in results)
    return f"{markdown(rows)}\n\n{commands}"


def filled(page: str) -> str:
    return MARKED.sub(lambda found: found[1] + section(*found[2].split()) + found[3], page)


def main() -> None:
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        page.write_text(filled(page.read_text()))


if __name__ == "__main__":
    main()
