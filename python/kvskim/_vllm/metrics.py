"""The workers' counters, as Prometheus metrics on the server's own /metrics."""

import functools
from collections.abc import Iterable
from typing import Any

from prometheus_client import Counter, Gauge
from vllm.v1.engine.async_llm import AsyncLLM

from .._counters import Counters

_TOTALS = {
    "bytes_read": "Bytes that decode steps read, of the cache and its index",
    "bytes_dense": "Bytes that dense attention would have read in those steps",
    "bytes_summarized": "The part of the bytes read that built the index",
    "decode_steps": "Decode queries, counted for each layer",
    "sparse_steps": "Decode steps that left out a row",
    "prompt_queries": "Prefill queries that kvskim attended, counted for each layer",
    "logits_rounded": "Logits that prefill worked out in integers",
    "logits_skipped": "Those of them that PV skipped",
}


class Metrics:
    def __init__(self) -> None:
        self._totals = {
            name: Counter(f"kvskim:{name}", words, ["rank"]) for name, words in _TOTALS.items()
        }
        self._fallbacks = Counter(
            "kvskim:fallbacks", "Steps of a lossy policy that read every row", ["rank", "reason"]
        )
        self._resident = Gauge(
            "kvskim:bytes_resident",
            "The cache and its index",
            ["rank"],
            multiprocess_mode="mostrecent",
        )
        self._seen: dict[Counter, int] = {}

    def _raise_to(self, series: Counter, total: int) -> None:
        series.inc(max(total - self._seen.get(series, 0), 0))
        self._seen[series] = total

    def record(self, of_ranks: Iterable[tuple[int, Counters]]) -> None:
        for rank, counters in of_ranks:
            for name, total in counters.items():
                if name in self._totals and isinstance(total, int):
                    self._raise_to(self._totals[name].labels(rank), total)
            for reason, steps in counters["fallbacks"].items():
                self._raise_to(self._fallbacks.labels(rank, reason), steps)
            self._resident.labels(rank).set(counters["bytes_resident"])


_metrics = functools.cache(Metrics)  # a registry takes each name once


@functools.cache
def publish_with_stats() -> None:
    """The workers are asked whenever the server logs its own statistics, so no scrape waits."""
    log_stats = AsyncLLM.do_log_stats

    async def do_log_stats(engine: Any) -> None:
        await log_stats(engine)
        # Of several API servers one asks, since their counters are summed.
        if not getattr(engine.engine_core, "client_index", 0) and not engine.errored:
            _metrics().record(await engine.collective_rpc("kvskim_counters"))

    AsyncLLM.do_log_stats = do_log_stats
