"""Fills in the docs' tables from bench/results.

What stands between `<!-- KIND NAME... -->` and `<!-- end -->` is replaced by a table of that kind,
made from the results of those names, and by their commands. A result holds either the `report` of
an evaluation, or the `table` of a benchmark's figures.
"""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
MARKED = re.compile(r"^(<!-- (?!end)([\w -]+) -->\n).*?^(<!-- end -->)", re.MULTILINE | re.DOTALL)
Rows = list[list[str]]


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
    return bool(runner["policy"] == f"{report.get('cache_type')} cache")


def subject(report: Any) -> str:
    model = re.sub(r"(-Q\w+)?(\.gguf)?$", "", report["model"])
    return f"{model}, {report['length'] // 1024}k"


def runners_of(report: Any) -> list[Any]:
    return [report["stock"], report["dense"], *report["policies"]]


def costs(runner: Any, timed: Any) -> list[str]:
    """Memory over dense's, then the speed of prefill and of decode over stock's."""
    for own in runners_of(timed) if timed else []:
        if own["policy"] == runner["policy"] and own["ms_per_token"]:
            stock = timed["stock"]
            return [
                percent(own["bytes_resident"] / timed["dense"]["bytes_resident"]),
                ratio(stock["prefill"]["ms_per_token"], own["prefill"]["ms_per_token"]),
                ratio(stock["ms_per_token"], own["ms_per_token"]),
            ]
    return ["", "", ""]


def gate_rows(reports: list[Any]) -> Iterator[list[str]]:
    """A timed report gives only the costs, for the others of its model and length."""
    yield [
        "Model, tokens",
        "Policy",
        "Verdict",
        "Answers kept",
        "KL on prose",
        "KL on answers",
        "Bytes read",
        "Memory",
        "Prefill",
        "Decode",
    ]
    timed = {subject(own): own for own in reports if own["dense"].get("ms_per_token")}
    shown = None
    for report in (own for own in reports if own not in timed.values()):
        model, times = subject(report), timed.get(subject(report))
        if model != shown:
            yield [model, "`dense`", "Exact", "", "", "", "100%", *costs(report["dense"], times)]
        shown = model
        for own in report["policies"]:
            yield [
                "",
                "Exact, as a control" if is_control(own, report) else name_of(own),
                own["verdict"].replace("-", " ").capitalize(),
                kept(own["kept"]),
                nats(own["kl"]),
                nats(own["answer_kl_above_stock"]),
                percent(own["share_read"]),
                *costs(own, times),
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


def outside_rows(reports: list[Any]) -> Iterator[list[str]]:
    """Other people's tasks, and the long reply."""
    yield ["Policy", "XQuAD", "LongEval", "Repeated in the long reply", "Bytes read in it"]
    (report,) = reports
    for own in runners_of(report):
        tasks = {task["task"]: task["kept"] for task in own["tasks"]}
        sample = own["sample"]
        yield [
            name_of(own),
            kept(tasks["squad"]),
            kept(tasks["own"]),
            f"{sample['repeated']:.1%}",
            percent(sample["share_read"]),
        ]


def shape_rows(reports: list[Any]) -> Iterator[list[str]]:
    """For each shape, the least of a ratio over the cells that a column covers."""
    (cells,) = reports
    batches = {"1": "1 query", "4": "4", "16": "16", "512": "512", "4x1": "4 requests"}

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
        "`dense` over ik_llama.cpp, q8_0 steps",
        *(
            f"`auto` over the best peer: {name}" if own == "1" else name
            for own, name in batches.items()
        ),
        "`auto` over `dense`, at 256",
        "At 8k, q8_0",
    ]
    for shape in sorted({cell["shape"] for cell in cells}):
        yield [
            shape,
            least(shape, "stock", 1),
            least(shape, "peer", 1),
            *(least(shape, "rival", 2, batch=batch) for batch in batches),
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


KINDS: dict[str, Callable[[list[Any]], Iterator[list[str]]]] = {
    "gate": gate_rows,
    "answers": answer_rows,
    "outside": outside_rows,
    "shapes": shape_rows,
    "served": served_rows,
}


def markdown(rows: Rows) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in rows]
    lines.insert(1, "|" + "---|" * len(rows[0]))
    return "\n".join(lines).replace("|  |", "| |").replace("|  |", "| |")


def section(kind: str, *names: str) -> str:
    results = list(map(load, names))
    if kind == "table":
        rows = [results[0]["table"][0], *(row for own in results for row in own["table"][1:])]
    else:
        rows = list(KINDS[kind]([own["report"] for own in results]))
    if kind == "outside":  # its command stands under the gate's table
        return f"{markdown(rows)}\n"
    commands = "".join(
        f"    {own['command']}    # {own.get('cpu', 'any CPU')}\n" for own in results
    )
    return f"{markdown(rows)}\n\n{commands}"


def filled(page: str) -> str:
    return MARKED.sub(lambda found: found[1] + section(*found[2].split()) + found[3], page)


def main() -> None:
    for page in (ROOT / "docs").glob("*.md"):
        page.write_text(filled(page.read_text()))


if __name__ == "__main__":
    main()
