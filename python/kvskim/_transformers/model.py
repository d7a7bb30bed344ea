"""Puts kvskim's attention and cache into one model, and takes them out again."""

import inspect
import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial, update_wrapper
from typing import Any

import torch
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    Cache,
    DynamicCache,
    GenerationConfig,
    PreTrainedModel,
)

from .._errors import ArgumentError, UnsupportedError
from .._policy import describe
from .._scorer import Scorer
from .attention import attention, current_cache, mask_function
from .cache import StoredCache, check_layers
from .latent import check_latent, is_latent
from .settings import Settings

NAME = "kvskim"
_ATTRIBUTE = "_kvskim"
_log = logging.getLogger(NAME)

AttentionInterface.register(NAME, attention)
AttentionMaskInterface.register(NAME, mask_function)


def _find_cache(*values: object) -> Cache | None:
    """By type, since versions of transformers name the argument differently."""
    return next((value for value in values if isinstance(value, Cache)), None)


def _forward(settings: Settings, original: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
    def option(name: str) -> Any:
        return getattr(settings.config, name, None) if named.get(name) is None else named[name]

    if option("output_attentions"):
        raise UnsupportedError("kvskim never forms attention weights, so cannot output them")
    cache = _find_cache(*given, *named.values())
    if cache is None and option("use_cache"):
        name = "cache" if "cache" in inspect.signature(original).parameters else "past_key_values"
        cache = named[name] = DynamicCache()
    stored = None if cache is None else StoredCache.adopt(cache, settings)
    token = current_cache.set(stored)
    try:
        with nullcontext() if stored is None else stored.forward_pass():
            return original(*given, **named)
    finally:
        current_cache.reset(token)


def _prepare_cache(
    settings: Settings,
    original: Callable[..., Any],
    generation_config: GenerationConfig,
    model_kwargs: dict[str, Any],
    *others: Any,
    **named: Any,
) -> None:
    if generation_config.use_cache is False:
        raise UnsupportedError("kvskim works on the cache, so generate needs use_cache=True")
    if generation_config.cache_implementation not in (None, "dynamic"):
        raise UnsupportedError(
            f"kvskim has its own cache, so cache_implementation must be None, "
            f"not '{generation_config.cache_implementation}'"
        )
    original(generation_config, model_kwargs, *others, **named)
    if (cache := _find_cache(*model_kwargs.values())) is not None:
        StoredCache.adopt(cache, settings).speculating = bool(generation_config.is_assistant)


def _prefill(
    settings: Settings,
    original: Callable[..., Any],
    input_ids: torch.Tensor,
    generation_config: GenerationConfig,
    model_kwargs: dict[str, Any],
    **named: Any,
) -> Any:
    cache = _find_cache(*model_kwargs.values())
    chunked = generation_config.prefill_chunk_size
    with cache.chunked_prompt() if chunked and isinstance(cache, StoredCache) else nullcontext():
        return original(input_ids, generation_config, model_kwargs, **named)


def _expand_kv(
    settings: Settings, original: Callable[..., Any], content: torch.Tensor, branch: torch.Tensor
) -> Any:
    return original(content, branch) if current_cache.get() is None else (content, branch)


@dataclass
class _Attachment:
    settings: Settings
    own_attention: str
    # Each wrapped method's owner and name, and what the instance itself had under that name.
    wrapped: list[tuple[object, str, object]] = field(default_factory=list)

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """A partial follows the model through copy.deepcopy, where a closure would not."""
        original = getattr(owner, name)
        self.wrapped.append((owner, name, vars(owner).get(name)))
        setattr(owner, name, update_wrapper(partial(wrapper, self.settings, original), original))


def _decoder_of(model: PreTrainedModel) -> PreTrainedModel:
    if not isinstance(model, PreTrainedModel):
        raise ArgumentError(
            f"the model is a {type(model).__name__}, not a transformers model; "
            "for a pipeline, pass its .model"
        )
    decoder = model.get_decoder()
    return decoder if isinstance(decoder, PreTrainedModel) else model


def _check_model(model: PreTrainedModel, decoder: PreTrainedModel) -> None:
    name = type(model).__name__
    if model.config.is_encoder_decoder or getattr(decoder.config, "add_cross_attention", False):
        raise UnsupportedError(f"{name} has cross-attention; kvskim serves decoder-only models")
    if not model.can_generate():
        raise UnsupportedError(f"{name} does not generate; load it with AutoModelForCausalLM")
    if not decoder._can_set_attn_implementation():
        raise UnsupportedError(f"{name} does not use transformers' AttentionInterface")
    if decoder.device.type not in ("cpu", "cuda"):
        raise UnsupportedError(f"the model is on {decoder.device}; kvskim runs on the CPU or CUDA")
    check_layers(decoder.config)


def attach(model: PreTrainedModel, policy_text: str, scorer: Scorer | None) -> None:
    decoder = _decoder_of(model)
    policy = describe(policy_text)
    if scorer is not None and not (callable(scorer) and policy.evicts and not policy.recalls):
        raise ArgumentError("a scorer is a function, for a policy that evicts, such as 'knorm'")
    _check_model(model, decoder)
    latent_layers = [module for module in decoder.modules() if is_latent(module)]
    for module in latent_layers:
        check_latent(module)
    if policy.recalls and not latent_layers:
        raise UnsupportedError(f"vestige needs an MLA cache, and {type(model).__name__} has none")
    detach(model)
    settings = Settings(policy, scorer, decoder.config)
    attachment = _Attachment(settings, decoder.config._attn_implementation)
    decoder.set_attn_implementation(NAME)
    attachment.wrap(decoder, "forward", _forward)
    attachment.wrap(model, "_prepare_cache_for_generation", _prepare_cache)
    attachment.wrap(model, "_prefill", _prefill)
    for module in latent_layers:
        attachment.wrap(module, "expand_kv", _expand_kv)
    setattr(model, _ATTRIBUTE, attachment)
    if policy.lossy:
        _log.warning(
            "kvskim: active with policy %s. Treat this policy as lossy: "
            "check it on your model with `kvskim eval`.",
            policy.text,
        )
    if policy.recalls and hasattr(decoder, "rotary_emb"):
        _log.warning(
            "kvskim: this model rotates its MLA rows, and vestige's salience signal "
            "is not known to hold for such models."
        )


def detach(model: PreTrainedModel) -> None:
    decoder = _decoder_of(model)
    attachment: _Attachment | None = vars(model).pop(_ATTRIBUTE, None)
    if not attachment:
        return
    for owner, name, own in attachment.wrapped:
        delattr(owner, name)
        if own is not None:
            setattr(owner, name, own)
    decoder.set_attn_implementation(attachment.own_attention)


def settings_of(model: PreTrainedModel) -> Settings:
    attachment: _Attachment | None = getattr(model, _ATTRIBUTE, None)
    if not attachment:
        raise ArgumentError("kvskim is not enabled for this model")
    return attachment.settings
