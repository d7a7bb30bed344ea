"""Draws the times of `kvskim eval --json`, read from stdin, as the README's picture."""

import json
import sys

from matplotlib import pyplot


def main() -> None:
    report = json.load(sys.stdin)
    runners = {"stock llama.cpp": report["stock"], "kvskim dense (exact)": report["dense"]}
    runners |= {f"kvskim {own['policy']} (lossy)": own for own in report["policies"]}
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(6.4, 3.2), layout="constrained")
    for name, runner in runners.items():
        points = [(point["tokens"], point["ms_per_token"]) for point in runner["times"]]
        axes.plot(*zip(*points, strict=True), marker="o", label=name)
    axes.set(xlabel="context, tokens", ylabel="ms per token", xlim=0, ylim=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(sys.stdout, format="svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
