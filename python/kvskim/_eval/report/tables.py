"""A summary's tables, for the terminal and the page."""

from collections.abc import Callable, Iterator
from textwrap import indent
from typing import NamedTuple

from tabulate import tabulate

from .. import gate
from .intervals import Interval
from .summary import Json, ratio


class Table(NamedTuple):
    title: str
    headings: list[str]
    rows: list[list[str]]
    notes: list[str]

    def formatted(self, form: str) -> str:
        sides = ["left", *["right"] * (len(self.headings) - 1)] if self.rows else None
        return tabulate(self.rows, self.headings, form, colalign=sides, disable_numparse=True)


def _figure(value: float | None, form: str, unit: str = "") -> str:
    return "-" if value is None else f"{value:{form}}{unit}"


def _shares(own: Interval) -> str:
    if not own["count"]:
        return "-"
    return f"{own['mean']:.1%} [{100 * own['low']:.1f}, {100 * own['high']:.1f}]"


def _nats(own: Interval) -> str:
    return "{mean:.4f} [{low:.4f}, {high:.4f}]".format(**own) if own["count"] else "-"


def _part(part: int, whole: int) -> str:
    return f"{part} of {whole}" if whole else "-"


def _by_runner(
    title: str, runners: list[Json], columns: dict[str, Callable[[Json], str]], *notes: str
) -> Table:
    rows = [[own["policy"], *(cell(own) for cell in columns.values())] for own in runners]
    return Table(title, ["", *columns], rows, list(filter(None, notes)))


def runners_of(summary: Json) -> list[Json]:
    return [summary["stock"], summary["dense"], *summary["policies"]]


def _gate_table(summary: Json) -> Table:
    stock, right = summary["stock"], summary["dense"]["kept"]["count"]
    return _by_runner(
        "Quality gate",
        [stock, *summary["policies"]],
        {
            "cases": lambda own: str(own["kept"]["count"]),
            "answers kept": lambda own: _shares(own["kept"]),
            "multi-key, copying": lambda own: _shares(own["kept_hard"]),
            "KL on prose": lambda own: _nats(own["kl"]),
            "on answers, less stock's": lambda own: (
                "-" if own is stock else _nats(own["answer_kl_above_stock"])
            ),
            "near ties lost": lambda own: _part(
                own["near_ties"]["lost"], own["near_ties"]["right"]
            ),
            "gained": lambda own: _part(own["near_ties"]["gained"], own["near_ties"]["wrong"]),
        },
        f"Dense got {right} of {len(summary['cases'])} cases right. One counts if stock did too, "
        "the policy skipped or rounded rows in it, and it is no near tie.",
        "In a near tie, dense's runner-up was within a nat at a token of the answer. Only the KL "
        "on answers takes those in.",
        f"A pass needs {gate.KEPT_PERCENT}%, {gate.HARD_KEPT_PERCENT}%, and at most {gate.KL} nats "
        "in each. Brackets hold 95% intervals.",
    )


def _speeds(
    dense: Json, pick: Callable[[Json], Json], form: str
) -> dict[str, Callable[[Json], str]]:
    def ms(own: Json) -> float | None:
        return pick(own).get("ms_per_token")

    return {
        "ms/token": lambda own: _figure(ms(own), form),
        "in attention": lambda own: _figure(pick(own).get("attention_ms"), form),
        "speed over dense": lambda own: _figure(ratio(ms(dense), ms(own)), ".2f", "x"),
    }


def tables_of(summary: Json) -> Iterator[Table]:
    """The most important comes last."""
    runners, dense = runners_of(summary), summary["dense"]
    if tokens := dense["kl"]["count"]:
        prose: dict[str, Callable[[Json], str]] = {
            "mean KL": lambda own: _figure(own["kl"]["mean"], ".4f"),
            "99th percentile": lambda own: _figure(own["kl_p99"], ".4f"),
            "same top token": lambda own: _shares(own["same_top"]),
            "perplexity": lambda own: _figure(own["perplexity"], ".2f"),
        }
        yield _by_runner("Prose", runners, prose, f"Against dense, over {tokens} forced tokens.")
    if "sample" in dense:
        yield _by_runner(
            "A long reply",
            runners,
            {
                "repeated": lambda own: _figure(own["sample"]["repeated"], ".1%"),
                "bytes read": lambda own: _figure(own["sample"]["share_read"], ".1%"),
            },
            "The share of its runs of 8 tokens that came before, in one sample of "
            f"{dense['sample']['tokens']} tokens. The gate does not count it.",
        )
    chunk = dense["prefill"].get("tokens")
    waits: dict[str, Callable[[Json], str]] = {
        "whole context": lambda own: _figure(own["wait"], ".1f", " s"),
        "from --cache-dir": lambda own: _figure(own["wait_restarted"], ".1f", " s"),
    }
    yield _by_runner(
        "Prefill",
        runners,
        {"PV skipped": lambda own: _figure(own["prefill"]["share_skipped"], ".1%")}
        | _speeds(dense, lambda own: own["prefill"], ".2f")
        | (waits if dense["wait_restarted"] else {}),
        "A share is given for a policy that read the contexts in integers.",
        f"A token's time is for the last {chunk} tokens of the first context." if chunk else "",
    )
    timed = (
        f"Memory and time are at {summary['contexts'][0]['tokens']} tokens of the first context."
    )
    yield _by_runner(
        "Cost",
        runners,
        {
            "bytes read": lambda own: _figure(own.get("share_read"), ".1%"),
            "resident": lambda own: _figure(ratio(own["bytes_resident"], 1e6), ".1f", " MB"),
        }
        | _speeds(dense, lambda own: next(iter(own["times"]), {}), ".1f"),
        "Bytes are over all tasks, index included. "
        + (timed if dense["times"] else "Nothing was timed."),
        "Stock has flash attention on or off, whichever is faster."
        * bool(dense["times"] and summary["host"] == "llama.cpp"),
    )
    yield _gate_table(summary)


def task_table(policy: Json) -> Table:
    rows = [
        [
            own["task"],
            _part(own["kept"]["count"], own["cases"]),
            _shares(own["kept"]),
            _figure(own["share_read"], ".1%"),
        ]
        for own in policy["tasks"]
    ]
    return Table(policy["policy"], ["task", "counted", "answers kept", "bytes read"], rows, [])


def describe_run(summary: Json) -> str:
    lengths = [own["tokens"] for own in summary["contexts"]]
    plural = "s" * (len(lengths) > 1)
    return (
        f"{summary['model']} in {summary['host']}, {len(lengths)} context{plural} "
        f"of up to {max(lengths)} tokens, {summary['cache_type']} cache, question "
        f"{summary['order']}, seed {summary['seed']}."
    )


def verdict_lines(policy: Json) -> list[str]:
    heading = f"{policy['policy']}: {policy['verdict']}"
    return [heading, *policy["reasons"], policy["covers"], f"Next: {policy['next']}"]


def report_text(summary: Json) -> str:
    """The verdict comes last, where a terminal shows it."""
    lines = [describe_run(summary)]
    for table in (*map(task_table, summary["policies"]), *tables_of(summary)):
        lines += [
            "",
            table.title,
            indent("\n".join([table.formatted("plain"), *table.notes]), "  "),
        ]
    lines += ["", "Verdict"]
    lines += ["  " + "\n    ".join(verdict_lines(policy)) for policy in summary["policies"]]
    if "commands" in summary:
        lines += ["", "To use"]
        lines += ["  {need}. {why}:\n    {command}".format(**own) for own in summary["commands"]]
    return "\n".join(lines)
