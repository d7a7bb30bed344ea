"""What `ask` tells of an answer, on stderr."""

import sys
from typing import Any

Run = dict[str, Any]  # as --json prints it


def _name(run: Run) -> str:
    if "stock" in run:
        return f"stock {run['stock']}"
    return str(run["policy"] + ", restarted" * ("restarted" in run))


def _share_read(run: Run) -> float:
    stats = run.get("stats", {})
    return stats["bytes_read"] / stats["bytes_dense"] if stats.get("bytes_dense") else 1


def _wait(run: Run) -> float:
    return float(run["prompt_seconds"] + run["answer_seconds"])


def print_run(run: Run) -> None:
    stats = run["stats"]
    text = f"\nPrompt: {run['prompt_tokens']} tokens in {run['prompt_seconds']:.1f} s"
    if run["reused_tokens"]:
        text += f", {run['reused_tokens']} of them read before"
    text += f". Answer: {run['answer_tokens']} tokens at {run['ms_per_token']:.1f} ms each"
    if run["cut_short"]:
        text += ", stopped by the limit (-n)"
    text += f".\n{run['policy']} read {_share_read(run):.0%} of the cache"
    text += f", with {stats['bytes_resident'] / 1e6:.1f} MB in memory"
    if stats["bytes_archived"]:
        text += f" and {stats['bytes_archived'] / 1e6:.1f} MB in the archive"
    text += f"; {stats['sparse_steps']} of {stats['decode_steps']} steps were sparse"
    text += "".join(f', {steps} dense as "{why}"' for why, steps in stats["fallbacks"].items())
    text += "."
    if stats["logits_rounded"]:
        skipped = stats["logits_skipped"] / stats["logits_rounded"]
        text += f"\nIt read the prompt in integers, and skipped {skipped:.0%} of PV."
    if bound := 100 * stats["certified_bound"]:
        text += f"\nIt is proved that no head left out more than {bound:.3g}% of its attention."
    print(text, file=sys.stderr)


def print_comparison(first: Run, others: list[Run]) -> None:
    from tabulate import tabulate

    stock = [run for run in others if "stock" in run]
    runs = [*reversed([first, *(run for run in others if "restarted" not in run)])]
    runs += [run for run in others if "restarted" in run]
    wait, step = min(map(_wait, stock)), min(run["ms_per_token"] for run in stock)
    rows = [
        [
            _name(run),
            f"{run['prompt_seconds']:.1f}",
            f"{run['answer_seconds']:.2f}",
            f"{wait / _wait(run):.2f}x",
            f"{run['ms_per_token']:.1f}",
            f"{step / run['ms_per_token']:.2f}x" if run["answer_tokens"] > 1 else "-",
            f"{run['cache_bytes'] / 1e6:.1f}",
            f"{_share_read(run):.0%}",
            "above" if run is first else ["differs", "the same"][run["answer"] == first["answer"]],
        ]
        for run in runs
    ]
    headings = [
        "",
        "prompt, s",
        "answer, s",
        "speed-up",
        "ms/token",
        "speed-up",
        "cache, MB",
        "read",
        "answer",
    ]
    sides = ["left", *["right"] * 7, "left"]
    lines = ["", tabulate(rows, headings, "plain", colalign=sides, disable_numparse=True)]
    lines.append("The speed-ups, of the whole wait and of a token, are over the faster stock.")
    lines += [
        f"\n{_name(run)} answered: {run['answer']}"
        for run in runs
        if run["answer"] != first["answer"]
    ]
    print(*lines, sep="\n", file=sys.stderr)
