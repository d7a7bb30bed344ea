"""Puts kvskim's attention and cache into one model, and takes them out again."""

import copy
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial, update_wrapper
from typing import Any

from torch.nn import Module
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from .._errors import ArgumentError, UnsupportedError
from .._policy import named_or_default
from .._scorer import Scorer
from . import log, wrappers
from .attention import attention, mask_function
from .cache import check_layers
from .latent import check_latent, is_latent
from .replay import Replay
from .rotary import find_rotaries
from .settings import Settings

NAME = "kvskim"
_ATTRIBUTE = "_kvskim"

AttentionInterface.register(NAME, attention)
AttentionMaskInterface.register(NAME, mask_function)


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
        setattr(
            owner, name, update_wrapper(partial(wrapper, self.settings, owner, original), original)
        )


def unwrap(given: object) -> PreTrainedModel:
    """PEFT, torch.compile and DistributedDataParallel each hold the model as a submodule."""
    for module in given.modules() if isinstance(given, Module) else ():
        if isinstance(module, PreTrainedModel):
            return module
    raise ArgumentError(
        f"the model is a {type(given).__name__}, not a transformers model; "
        "for a pipeline, pass its .model"
    )


def _copy_configs(model: PreTrainedModel) -> None:
    """The choice of attention lives in the config, which other models may share."""
    copies: dict[int, Any] = {}
    owners = [
        (module, name, value)
        for module in model.modules()
        for name, value in vars(module).items()
        if isinstance(value, PreTrainedConfig)
    ]
    for module, name, config in owners:
        setattr(module, name, copy.deepcopy(config, copies))


def decoder_of(model: PreTrainedModel) -> PreTrainedModel:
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


@contextmanager
def _not_training(model: Module) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        yield
    finally:
        for module in training:
            module.training = True


def attach(
    given: Module,
    policy_text: str | None,
    scorer: Scorer | None,
    tokenizer: PreTrainedTokenizerBase | None,
) -> AbstractContextManager[object]:
    """Leaving the result, if it is ever entered, gives the model what it had before."""
    model = unwrap(given)
    decoder = decoder_of(model)
    policy = named_or_default(policy_text)
    if scorer is not None and not (callable(scorer) and policy.evicts and not policy.recalls):
        raise ArgumentError("a scorer is a function, for a policy that evicts, such as 'knorm'")
    _check_model(model, decoder)
    latent_layers = [module for module in decoder.modules() if is_latent(module)]
    for module in latent_layers:
        check_latent(module)
    if policy.recalls and not latent_layers:
        raise UnsupportedError(f"vestige needs an MLA cache, and {type(model).__name__} has none")
    if policy.fits_queries and latent_layers:
        raise UnsupportedError("expected takes no MLA cache, whose covariances would outweigh it")
    settings = Settings(policy, scorer, decoder.config)
    settings.cache_is_whole = not any(
        hasattr(own, name) for own in model.modules() for name in ("_setup_cache", "rope_deltas")
    )
    if policy.fits_queries:
        with _not_training(decoder):
            settings.rotaries = find_rotaries(decoder)
    if policy.replays and scorer is None:
        settings.replay = Replay(model, decoder, wrappers.cache_argument(decoder), tokenizer)
    undo = _restorer(model)
    _install(model, settings)
    if policy.lossy:
        log.lossy(policy)
    if policy.recalls and hasattr(decoder, "rotary_emb"):
        log.rotary_vestige()
    return undo


def _restorer(model: PreTrainedModel) -> ExitStack:
    earlier = settings_of(model) if hasattr(model, _ATTRIBUTE) else None
    reference = weakref.ref(model)  # a notebook keeps each cell's result

    def restore() -> None:
        if (alive := reference()) is not None:
            _install(alive, earlier) if earlier else detach(alive)

    stack = ExitStack()
    stack.callback(restore)
    return stack


def _install(model: PreTrainedModel, settings: Settings) -> None:
    decoder = decoder_of(model)
    detach(model)
    _copy_configs(model)
    settings.config = decoder.config
    own_attention = decoder.config._attn_implementation
    if own_attention == NAME:  # it was built from an enabled model's config
        own_attention = decoder.get_correct_attn_implementation(None)
    attachment = _Attachment(settings, own_attention)
    decoder.set_attn_implementation(NAME)
    attachment.wrap(decoder, "forward", wrappers.forward)
    attachment.wrap(model, "generate", wrappers.generate)
    attachment.wrap(model, "_prepare_cache_for_generation", wrappers.prepare_cache)
    attachment.wrap(model, "_prefill", wrappers.prefill)
    attachment.wrap(model, "init_continuous_batching", wrappers.continuous_batching)
    for module in filter(is_latent, decoder.modules()):
        attachment.wrap(module, "expand_kv", wrappers.expand_kv)
    setattr(model, _ATTRIBUTE, attachment)


def detach(given: Module) -> None:
    model = unwrap(given)
    attachment: _Attachment | None = vars(model).pop(_ATTRIBUTE, None)
    if not attachment:
        return
    for owner, name, own in attachment.wrapped:
        delattr(owner, name)
        if own is not None:
            setattr(owner, name, own)
    decoder_of(model).set_attn_implementation(attachment.own_attention)
    attachment.settings.progress.finish()


def settings_of(model: Module) -> Settings:
    attachment: _Attachment | None = getattr(unwrap(model), _ATTRIBUTE, None)
    if not attachment:
        raise ArgumentError("kvskim is not enabled for this model")
    return attachment.settings


@contextmanager
def borrowed(given: Module) -> Iterator[PreTrainedModel]:
    """Any policies may be attached meanwhile. Then it has its own again, with its counters."""
    model = unwrap(given)
    _check_model(model, decoder_of(model))
    with _restorer(model), _not_training(model):
        yield model
