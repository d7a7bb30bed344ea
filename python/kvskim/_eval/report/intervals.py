"""Means with their 95% intervals, as {mean, low, high, count}."""

from typing import Any

import numpy as np

Interval = dict[str, Any]
_NONE = {"mean": None, "low": None, "high": None, "count": 0}


def binomial(successes: int, trials: int) -> Interval:
    """Clopper and Pearson's exact one."""
    if not trials:
        return dict(_NONE)
    from scipy import stats

    low, high = map(float, stats.binomtest(successes, trials).proportion_ci())
    return {"mean": successes / trials, "low": low, "high": high, "count": trials}


def bootstrap(values: list[float], block: int) -> Interval:
    """Neighbouring tokens' errors go together, so whole blocks are drawn."""
    if not values:
        return dict(_NONE)
    from scipy import stats

    low = high = mean = float(np.mean(values))
    if len(values) > block:
        parts = np.array_split(values, -(-len(values) // block))
        means = [part.mean() for part in parts]
        drawn = stats.bootstrap((means,), np.mean, n_resamples=2000, method="percentile", rng=0)
        low, high = map(float, drawn.confidence_interval)
    return {"mean": mean, "low": low, "high": high, "count": len(values)}


def share(flags: list[float], block: int) -> Interval:
    """The wider of the two, since a bootstrap of all ones has no width."""
    drawn, exact = bootstrap(flags, block), binomial(round(sum(flags)), len(flags))
    if flags:
        drawn |= {"low": min(drawn["low"], exact["low"]), "high": max(drawn["high"], exact["high"])}
    return drawn
