"""vLLM's worker, with our backend, room for the index, and the counters in its log."""

import gc
import json
import time
from typing import Any

import torch
from vllm import envs
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from .._counters import Counters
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


def _prompt_tokens(step: Any) -> int:
    new = {request.req_id for request in step.scheduled_new_reqs}
    return sum(
        tokens
        for request, tokens in step.num_scheduled_tokens.items()
        if request in new or step.scheduled_cached_reqs.is_context_phase(request)
    )


class Worker(StockWorker):
    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        register_backend(_BACKEND, f"{__package__}.{_MODULE}.Backend")
        self._layers = Layers(self.vllm_config.additional_config[POLICY_KEY], _logger.info)
        self._logged_at = 0.0

    def _attention_modules(self) -> dict[str, Any]:
        """A hybrid model's state-space and linear-attention layers stay vLLM's."""
        modules = self.vllm_config.compilation_config.static_forward_context
        return {
            name: module
            for name, module in modules.items()
            if hasattr(module, "get_attn_backend") and not module.get_attn_backend().is_ssm()
        }

    def load_model(self, **options: Any) -> None:
        super().load_model(**options)
        for name, module in self._attention_modules().items():
            if (backend := module.get_attn_backend()) is not _BACKEND.get_class():
                raise UnsupportedError(f"kvskim does not support {backend.__name__}, in {name}")
            module.impl.layers = self._layers

    def extensible_kv_cache_unsupported_reason(self) -> str:
        """That cache gets its size after the CUDA graphs are captured, and they hold the index."""
        return "kvskim sizes its index before CUDA graphs are captured"

    def determine_available_memory(self) -> int:
        available: int = super().determine_available_memory()
        impls = [module.impl for module in self._attention_modules().values()]
        # vLLM has profiled with a small cache, and counts on having that memory back.
        for impl in impls:
            impl.let_go()
        gc.collect()
        torch.cuda.empty_cache()
        shapes = {(own.layer, own.num_heads, own.num_kv_heads, own.head_size) for own in impls}
        costs = [self._layers.cost(*shape, self.vllm_config) for shape in shapes]
        # Layers of unlike shapes may take turns with the same blocks, so each may index them all.
        shares, scratches = zip(*costs, strict=True)
        self._layers.shared.scratch = torch.empty(
            max(scratches), dtype=torch.uint8, device=self.device
        )
        for_rows = int((available - max(scratches)) / (1 + sum(shares)))
        _logger.info(
            "kvskim: policy %s; of %.1f MiB for the KV cache, index and scratch take %.1f",
            self._layers.shared.policy,
            available / 2**20,
            (available - for_rows) / 2**20,
        )
        return for_rows

    def kvskim_counters(self) -> tuple[int, Counters]:
        return self.rank, self._layers.counters()

    def execute_model(self, scheduler_output: Any) -> Any:
        if copies := scheduler_output.kv_cache_block_copies:
            self._layers.follow_copies(copies, self.model_runner.kv_cache_config.num_blocks)
        output = super().execute_model(scheduler_output)
        if scheduled := scheduler_output.total_num_scheduled_tokens:
            prompt = _prompt_tokens(scheduler_output)
            self._layers.progress.add_pass(prompt, scheduled - prompt)
        now = time.monotonic()
        # vLLM sends one empty step when its last request has ended.
        idle = not scheduled and scheduler_output.finished_req_ids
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
