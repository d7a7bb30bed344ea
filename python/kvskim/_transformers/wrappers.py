"""What `enable` puts around a model's methods. Each gets the settings, the owner and its method."""

import inspect
import weakref
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from contextvars import ContextVar
from typing import Any, NoReturn, TypeAlias

import torch
from transformers import Cache, DynamicCache, GenerationConfig

from .._errors import UnsupportedError
from .attention import current_pass
from .cache import StoredCache
from .forward_pass import ForwardPass
from .replay import prompt_of
from .settings import Settings
from .untraced import untraced, untraced_but_for_its_calls

Method: TypeAlias = Callable[..., Any]

# Only generate brings drafts. Outside it, several tokens are prefill.
_generating = ContextVar("generating", default=False)


def _find_cache(*values: object) -> Cache | None:
    """By type, since versions of transformers name the argument differently."""
    return next((value for value in values if isinstance(value, Cache)), None)


def cache_argument(decoder: Any) -> str:
    parameters = inspect.signature(decoder.forward).parameters
    return "cache" if "cache" in parameters else "past_key_values"


def _new_cache(decoder: Any, given: tuple[Any, ...], named: dict[str, Any]) -> Cache:
    # RecurrentGemma keeps its states in its layers, and clears them only with a cache of its own.
    if hasattr(decoder, "_setup_cache"):
        inputs = (*given, named.get("input_ids"), named.get("inputs_embeds"))
        batch_size = next((len(own) for own in inputs if own is not None), 0)
        decoder._setup_cache(decoder.config, batch_size, decoder.device, decoder.dtype)
    return DynamicCache()


@untraced
def _start_pass(
    settings: Settings, decoder: Any, given: tuple[Any, ...], named: dict[str, Any]
) -> tuple[dict[str, Any], ExitStack]:
    """Returns the arguments with a cache among them, and what must end with the pass."""

    def option(name: str) -> Any:
        return getattr(settings.config, name, None) if named.get(name) is None else named[name]

    if option("output_attentions"):
        raise UnsupportedError("kvskim never forms attention weights, so cannot output them")
    if named.get("return_shared_kv_states"):
        raise UnsupportedError("kvskim's cache holds no tensors that an assistant could share")
    cache = _find_cache(*given, *named.values())
    if cache is None and option("use_cache"):
        cache = _new_cache(decoder, given, named)
        named = named | {cache_argument(decoder): cache}
    ending, running = ExitStack(), None
    if cache is not None:
        stored = StoredCache.adopt(cache, settings)
        stored.decoder = weakref.ref(decoder)
        if settings.replay and not stored.batch.has_evicted:
            stored.eviction.token_ids[stored.batch.seen :] = prompt_of(given, named)
        running = ForwardPass(stored)
        ending.enter_context(running.guard(_generating.get()))
    ending.callback(current_pass.reset, current_pass.set(running))
    return named, ending


@untraced
def _end_pass(ending: ExitStack, error: BaseException | None) -> None:
    ending.__exit__(None if error is None else type(error), error, None)


# The decoder's own code can be compiled, and the cache's cannot.
@untraced_but_for_its_calls
def forward(settings: Settings, decoder: Any, own: Method, /, *given: Any, **named: Any) -> Any:
    named, ending = _start_pass(settings, decoder, given, named)
    try:
        result = own(*given, **named)
    except BaseException as error:
        _end_pass(ending, error)
        raise
    _end_pass(ending, None)
    return result


def generate(settings: Settings, model: Any, own: Method, /, *given: Any, **named: Any) -> Any:
    token = _generating.set(True)
    try:
        return own(*given, **named)
    finally:
        _generating.reset(token)


def prepare_cache(
    settings: Settings,
    model: Any,
    own: Method,
    generation_config: GenerationConfig,
    model_kwargs: dict[str, Any],
    *others: Any,
    **named: Any,
) -> None:
    if generation_config.use_cache is False:
        if model.generation_config.use_cache is not False:
            raise UnsupportedError("kvskim works on the cache, so generate needs use_cache=True")
        # Training leaves this in many checkpoints. The config is this call's own copy.
        generation_config.use_cache = True
    if generation_config.cache_implementation not in (None, "dynamic"):
        raise UnsupportedError(
            f"kvskim has its own cache, so cache_implementation must be None, "
            f"not '{generation_config.cache_implementation}'"
        )
    own(generation_config, model_kwargs, *others, **named)
    if (cache := _find_cache(*model_kwargs.values())) is not None:
        stored = StoredCache.adopt(cache, settings)
        stored.eviction.speculating = bool(generation_config.is_assistant)
        # An assistant is called anew for every round of drafts.
        stored.awaits_prefill = not (stored.eviction.speculating and stored.get_seq_length())


def prefill(
    settings: Settings,
    model: Any,
    own: Method,
    input_ids: torch.Tensor,
    generation_config: GenerationConfig,
    model_kwargs: dict[str, Any],
    **named: Any,
) -> Any:
    cache = _find_cache(*model_kwargs.values())
    chunked = generation_config.prefill_chunk_size
    with cache.chunked_prefill() if chunked and isinstance(cache, StoredCache) else nullcontext():
        return own(input_ids, generation_config, model_kwargs, **named)


def continuous_batching(*given: Any, **named: Any) -> NoReturn:
    raise UnsupportedError(
        "kvskim cannot serve generate_batch or continuous batching, which have their own cache and "
        "attention; call generate with a padded batch, or kvskim.disable(model) first"
    )


@untraced
def expand_kv(
    settings: Settings, module: Any, own: Method, latent: torch.Tensor, rope: torch.Tensor
) -> Any:
    return own(latent, rope) if current_pass.get() is None else (latent, rope)
