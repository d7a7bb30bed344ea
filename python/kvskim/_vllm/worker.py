"""vLLM's worker, with our backend, room for the index, and the counters in its log."""

import json
import time
from typing import Any

from vllm import envs
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.utils import compute_iteration_details

from .._errors import UnsupportedError
from .config import POLICY_KEY
from .layers import Layers

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as StockWorker

    _BACKEND, _MODULE = AttentionBackendEnum.CPU_ATTN, "cpu"
else:
    from vllm.v1.worker.gpu_worker import Worker as StockWorker

    _BACKEND, _MODULE = AttentionBackendEnum.FLASH_ATTN, "cuda"

_logger = init_logger("vllm.kvskim")


class Worker(StockWorker):
    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        register_backend(_BACKEND, f"{__package__}.{_MODULE}.Backend")
        self._layers = Layers(self.vllm_config.additional_config[POLICY_KEY], _logger.info)
        self._logged_at = 0.0

    def _modules(self) -> dict[str, Any]:
        return dict(self.vllm_config.compilation_config.static_forward_context)

    def load_model(self, **options: Any) -> None:
        super().load_model(**options)
        for name, module in self._modules().items():
            if not hasattr(module, "get_attn_backend"):
                continue
            if (backend := module.get_attn_backend()) is not _BACKEND.get_class():
                raise UnsupportedError(f"kvskim does not support {backend.__name__}, in {name}")
            module.impl.layers = self._layers

    def determine_available_memory(self) -> int:
        available: int = super().determine_available_memory()
        modules, costs = self._modules(), {}
        for name, spec in self.get_kv_cache_spec().items():
            shape, impl = (spec.num_kv_heads, spec.block_size, spec.head_size), modules[name].impl
            if shape not in costs:
                costs[shape] = self._layers.cost(impl.layer, spec, impl.num_heads, self.vllm_config)
        # Layers of unlike shapes may take turns with the same blocks, so each may index them all.
        shares, scratches = zip(*costs.values(), strict=True)
        for_rows = int((available - max(scratches)) / (1 + sum(shares)))
        _logger.info(
            "kvskim: policy %s; of %.1f MiB for the KV cache, index and scratch take %.1f",
            self._layers.policy,
            available / 2**20,
            (available - for_rows) / 2**20,
        )
        return for_rows

    def execute_model(self, scheduler_output: Any) -> Any:
        output = super().execute_model(scheduler_output)
        if scheduler_output.total_num_scheduled_tokens:
            work = compute_iteration_details(scheduler_output)
            self._layers.progress.add_pass(work.num_ctx_tokens, work.num_generation_tokens)
        now = time.monotonic()
        # vLLM sends one empty step when its last request has ended.
        idle = not scheduler_output.total_num_scheduled_tokens and scheduler_output.finished_req_ids
        if idle or now - self._logged_at >= envs.VLLM_LOG_STATS_INTERVAL:
            self._logged_at = now
            _logger.info("kvskim: rank %d: %s", self.rank, json.dumps(self._layers.counters()))
        if idle:  # `vllm serve` kills its workers when it stops, often before they can log
            self._layers.progress.finish()
        return output

    def shutdown(self) -> None:
        # A worker in a process of its own ends without running atexit's functions.
        self._layers.progress.finish()
        super().shutdown()
