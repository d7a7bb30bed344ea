"""Draws the README's picture from bench/results, to stdout."""

import sys

from matplotlib import pyplot
from write_tables import load

STOCK, PEER, OURS = "#888888", "#d55e00", "#0072b2"
Q8_0_SHARE = 34 / 64  # 32 bytes and a scale, for 32 numbers of two bytes


def number(cell: str) -> float:
    return float(cell.replace(",", "").rstrip("%"))


def main() -> None:
    prompts = load("prompt")["table"][1:]
    packed = {row[0]: number(row[1]) for row in load("pack")["table"][1:]}
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "kvskim"}
    figure, (wait, memory) = pyplot.subplots(1, 2, figsize=(9, 3), layout="constrained")

    lines = {"stock llama.cpp": STOCK, "ik_llama.cpp": PEER, "kvskim auto, unpacked": OURS}
    for column, (name, colour) in enumerate(lines.items(), 1):
        points = [(number(row[0]) / 1024, number(row[column]) / 60) for row in prompts]
        wait.plot(*zip(*points, strict=True), marker="o", label=name, color=colour)
    wait.set(title="Minutes to read a prompt, 3B", xlabel="prompt, k tokens", xlim=0, ylim=0)
    wait.legend(frameon=False)

    bars = {
        "stock llama.cpp, f16": (100, STOCK),
        "ik_llama.cpp, q8_0": (100 * Q8_0_SHARE, PEER),
        "kvskim auto": (packed["`auto`"], OURS),
    }
    shares, colours = zip(*bars.values(), strict=True)
    memory.bar_label(memory.barh(list(bars), shares, color=colours), fmt="%.0f%%", padding=3)
    memory.set(title="KV cache at 8k tokens, 350M", xticks=[], xlim=(0, 120))
    memory.invert_yaxis()
    memory.spines["bottom"].set_visible(False)
    for axes in wait, memory:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(sys.stdout, format="svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
