"""A summary as one page that needs no other file. All text is escaped, and in no attribute."""

import io
from html import escape

import matplotlib
from matplotlib.figure import Figure
from tabulate import tabulate

from .. import gate
from .summary import Json
from .tables import Table, describe_run, runners_of, tables_of, task_table, verdict_lines

_HEAD = """<!doctype html>
<html lang=en>
<meta charset=utf-8>
<meta name=viewport content='width=device-width,initial-scale=1'>
<meta http-equiv=Content-Security-Policy content="default-src 'none';style-src 'unsafe-inline'">
<title>kvskim eval</title>
<style>
body{font:15px/1.45 system-ui,sans-serif;color:#222;max-width:68rem;margin:2rem auto;padding:0 1rem}
h2{margin:2rem 0 .5rem;font-size:1.2rem}h3{margin:1rem 0 .3rem;font-size:1rem}p{margin:.3rem 0}
section{overflow-x:auto}table{border-collapse:collapse;font-variant-numeric:tabular-nums}
td,th{padding:.25rem .7rem;border-bottom:1px solid #ddd;text-align:left;white-space:nowrap}
details td{white-space:pre-line;vertical-align:top;overflow-wrap:anywhere;min-width:7rem}
small{display:block;color:#555}summary{cursor:pointer;margin:.4rem 0}svg{width:100%;height:auto}
</style>
<h1>kvskim eval</h1>"""
_CHARTS = {
    "kept": ("answers kept", gate.KEPT_PERCENT / 100),
    "kept_hard": ("multi-key and copying kept", gate.HARD_KEPT_PERCENT / 100),
    "kl": ("KL on prose (nats)", gate.KL),
    "answer_kl_above_stock": ("KL on answers, less stock's (nats)", gate.KL),
}


def _element(tag: str, text: str) -> str:
    return f"<{tag}>{escape(text)}</{tag}>"


def _table(table: Table, heading: str) -> str:
    notes = "".join(_element("small", note) for note in table.notes)
    return f"<section>{_element(heading, table.title)}{table.formatted('html')}{notes}</section>"


@matplotlib.rc_context({"svg.fonttype": "none", "text.parse_math": False})
def _charts(summary: Json) -> str:
    figure = Figure(figsize=(12, 7), layout="constrained")
    *quality, timed, key = figure.subplots(2, 3).flat
    for number, own in enumerate(runners_of(summary)):
        style = {"color": f"C{number}", "marker": "os"[number // 10], "label": own["policy"]}
        for axes, name in zip(quality, _CHARTS, strict=True):
            if (found := own[name])["count"]:
                read = 100 * (own.get("share_read") or 1)
                axes.plot(read, found["mean"], **style)
                axes.vlines(read, found["low"], found["high"], style["color"])
        points = [[point[name] for point in own["times"]] for name in ("tokens", "ms_per_token")]
        timed.plot(*points, **style)
    for axes, (label, limit) in zip(quality, _CHARTS.values(), strict=True):
        axes.axhline(limit, color="grey", linestyle="--")
        axes.set(xlabel="bytes read (% of dense)", ylabel=label, xlim=(0, None))
    timed.set(xlabel="tokens", ylabel="ms per token", ylim=(0, None))
    timed.set_visible(bool(summary["dense"]["times"]))
    key.legend(handles=timed.lines, loc="center", frameon=False)
    key.axis("off")
    drawn = io.StringIO()
    figure.savefig(
        drawn, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    return "<svg" + drawn.getvalue().partition("<svg")[2]


def _wrong(title: str, cases: list[Json], replies: list[Json | None]) -> str:
    rows = [
        [case["task"], case["question"], "\n".join(case["answers"]), case["lead"], reply["answer"]]
        for case, reply in zip(cases, replies, strict=True)
        if reply and not reply["right"]
    ]
    headings = ["task", "question", "answers", "given", "reply"]
    table = tabulate(rows, headings, "html", disable_numparse=True)
    heading = _element("summary", f"{title} {len(rows)}")
    return f"<details>{heading}<section>{table}</section></details>"


def page_html(summary: Json) -> str:
    policies, cases = summary["policies"], summary["cases"]
    parts = [_HEAD, _element("p", describe_run(summary)), "<h2>Verdict</h2>"]
    for heading, *lines in map(verdict_lines, policies):
        parts += [_element("h3", heading), *(_element("p", line) for line in lines)]
    parts += [_table(table, "h2") for table in reversed(list(tables_of(summary)))]
    parts += ["<h2>Quality against bytes read, and time against length</h2>", _charts(summary)]
    parts += ["<h2>Tasks</h2>", *(_table(task_table(own), "h3") for own in policies)]
    parts.append("<h2>Wrong answers</h2>")
    for i, policy in enumerate(policies):
        replies = [case["policies"][i] if "policies" in case else None for case in cases]
        parts.append(_wrong(f"{policy['policy']} lost", cases, replies))
    parts.append(_wrong("Dense itself got wrong", cases, [case["dense"] for case in cases]))
    return "\n".join([*parts, "</html>\n"])
