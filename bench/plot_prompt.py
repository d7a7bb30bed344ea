"""Draws the README's picture from bench/results, to stdout."""

import sys

from matplotlib import pyplot
from write_tables import PEER, TITLES, UNITS, best, load

LINES = {
    "stock": ("stock llama.cpp", "#888888"),
    PEER: ("ik_llama.cpp", "#d55e00"),
    "dense": ("kvskim's default", "#56b4e9"),
    "auto": ("kvskim -p auto", "#0072b2"),
}


def main() -> None:
    report = load("prompt")["report"]
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "kvskim"}
    picture, panels = pyplot.subplots(1, len(TITLES), figsize=(10, 3), layout="constrained")
    for axes, (figure, title) in zip(panels, TITLES.items(), strict=True):
        unit, scale = UNITS[figure]
        for build, (name, colour) in LINES.items():
            found = best(report, build, figure)
            points = [own / 1024 for own in found], [own * scale for own in found.values()]
            axes.plot(*points, marker=".", label=name, color=colour)
        axes.set(title=f"{title}, {unit}", xlabel="prompt, k tokens", xlim=0, ylim=0)
        axes.set_xticks(range(0, 33, 8))
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].legend(frameon=False)
    picture.savefig(sys.stdout, format="svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
