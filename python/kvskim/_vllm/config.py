"""Refuses what kvskim cannot serve, before any weights load, and has vLLM start our workers."""

from typing import Any

import vllm
from vllm.platforms import current_platform

from .._errors import UnsupportedError
from .._policy import named_or_default
from .._progress import log_interval
from .policies import check_policy

TESTED_VERSIONS = ("0.32", "0.33", "0.34", "0.35", "0.36")
PAGE_TOKENS = 64
GPU_HEAD_DIMS = range(8, 256 + 1, 8)  # as in kvskim_cuda.h
# The policy travels in the configuration, since workers on other machines get no environment.
POLICY_KEY = "kvskim_policy"
WORKER = f"{__package__}.worker.Worker"


def _check_host() -> None:
    if not vllm.__version__.startswith(tuple(f"{own}." for own in TESTED_VERSIONS)):
        raise UnsupportedError(
            f"vLLM {vllm.__version__} is installed, and kvskim is tested with "
            f"{TESTED_VERSIONS[0]} to {TESTED_VERSIONS[-1]}. "
            "Install one of those, or unset KVSKIM_POLICY"
        )
    if not (current_platform.is_cpu() or current_platform.is_cuda()):
        raise UnsupportedError(
            f"kvskim runs on vLLM's CPU and CUDA platforms, not on {current_platform.device_name!r}"
        )


def _check_options(config: Any) -> None:
    model, cache, parallel = config.model_config, config.cache_config, config.parallel_config
    refused = {
        f"a KV cache in {cache.cache_dtype}": cache.cache_dtype != "auto"
        and f"torch.{cache.cache_dtype}" != str(model.dtype),
        f"blocks of {cache.block_size} tokens; give a multiple of {PAGE_TOKENS}": (
            cache.user_specified_block_size and cache.block_size % PAGE_TOKENS
        ),
        "KV connectors or offloading, which fill blocks without telling its index": (
            config.kv_transfer_config or cache.kv_offloading_size
        ),
        "MLA models in vLLM": model.use_mla,
        "models that have no attention layer": model.is_attention_free,
        f"a head_dim of {model.get_head_size()} on a GPU, only multiples of 8 up to 256": (
            current_platform.is_cuda() and model.get_head_size() not in GPU_HEAD_DIMS
        ),
        "attention that is not causal": config.attention_config.use_non_causal
        or model.is_mm_prefix_lm
        or model.is_encoder_decoder
        or model.rswa_window,
        "context parallelism": parallel.decode_context_parallel_size > 1
        or parallel.prefill_context_parallel_size > 1,
        "VLLM_BATCH_INVARIANT": vllm.envs.VLLM_BATCH_INVARIANT,
        f"the worker class {parallel.worker_cls}": parallel.worker_cls not in ("auto", WORKER),
    }
    for what, present in refused.items():
        if present:
            raise UnsupportedError(f"kvskim does not support {what}")


def _use_flash_attention(attention: Any) -> None:
    """On some GPUs vLLM prefers another backend, and only this one has our subclass."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    if attention.backend not in (None, AttentionBackendEnum.FLASH_ATTN):
        raise UnsupportedError(f"kvskim needs the backend FLASH_ATTN, not {attention.backend.name}")
    attention.backend = AttentionBackendEnum.FLASH_ATTN


def adopt_configs() -> None:
    """Joins the step in which the platform settles each configuration."""
    _check_host()
    policy = named_or_default(None)
    check_policy(policy, "KVSKIM_POLICY")
    log_interval()
    settle = current_platform.check_and_update_config

    def adopt(config: Any) -> None:
        if config.model_config is not None:
            # vLLM is still importing itself when it loads plug-ins.
            from .metrics import publish_with_stats

            publish_with_stats()
            _check_options(config)
            if current_platform.is_cuda():
                _use_flash_attention(config.attention_config)
            config.parallel_config.worker_cls = WORKER
            config.additional_config[POLICY_KEY] = policy.text
        settle(config)

    current_platform.check_and_update_config = adopt
