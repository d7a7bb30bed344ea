"""A cache as a safetensors file, in the format that docs/transformers.md gives."""

import hashlib
import json
import os
import re
import tempfile
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import DynamicCache

from .._errors import ArgumentError, UnsupportedError
from .._store import Store
from .cache import StoredCache
from .identity import bytes_of, difference, identify
from .model import decoder_of, settings_of, unwrap
from .sequence import QueryWindow, Sequence
from .settings import SCORER_QUERIES, Settings

VERSION = 1  # raise it with any change, and go on reading the earlier ones
_VERSION_KEY, _DESCRIPTION_KEY = "kvskim_cache_version", "kvskim_cache"
_TYPES = {
    torch.int64: "I64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.uint8: "U8",
}
_STORE_FRONT = 48  # a record's header. The library checks the rest


def _checksum(description: str, tensors: dict[str, torch.Tensor]) -> bytes:
    digest = hashlib.sha256(description.encode())
    for name, tensor in sorted(tensors.items()):
        own = tensor.view(-1)[:_STORE_FRONT] if name.startswith("store.") else tensor
        digest.update(f"{name} {_TYPES.get(own.dtype)} {list(own.shape)}".encode())
        digest.update(bytes_of(own).data)
    return digest.digest()


def _policy_of(settings: Settings) -> dict[str, Any]:
    text = re.sub(",archive=.*", ",archive=FOLDER", settings.policy.text, flags=re.DOTALL)
    return {"text": text, "evicts": settings.policy.evicts, "scorer": bool(settings.scorer)}


# ---- Saving ----


@contextmanager
def _replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """A file that takes the path's place once it is whole and on the disk."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise ArgumentError(f"{path} is not a file")
    with tempfile.TemporaryDirectory(prefix=".kvskim-", dir=target.parent) as folder:
        with open(new := Path(folder, "cache"), "wb") as file:
            new.chmod(0o600)
            yield file
            file.flush()
            os.fsync(file.fileno())
        new.replace(target)


def _take_apart(cache: StoredCache) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """All but the stores."""
    batch, eviction = cache.batch, cache.eviction
    tensors = {"token_ids": torch.tensor(eviction.token_ids, dtype=torch.int64)}
    scales, states = {}, {}
    for number, sequence in enumerate(batch.sequences):
        tensors[f"padding.{number}"] = torch.tensor(sequence.padding, dtype=torch.int64)
        for layer, window in sequence.windows.items():
            tensors[f"queries.{number}.{layer}"] = window.latest(SCORER_QUERIES)
            scales[layer] = window.options["scale"]
    for index, own in enumerate(cache.layers):
        linear: Any = own
        for state in range(getattr(linear, "number_of_states", 0)):
            if linear.is_conv_states_initialized[state]:
                tensors[f"conv.{index}.{state}"] = linear.conv_states[state]
            if linear.is_recurrent_states_initialized[state]:
                tensors[f"recurrent.{index}.{state}"] = linear.recurrent_states[state]
            states[f"{index}.{state}"] = {
                "kernel": linear.conv_kernel_size[state],
                "started": linear.has_previous_state[state],
                "recording": linear.record_past,
            }
    description = {
        "policy": _policy_of(batch.settings),
        "positions": batch.seen,
        "sequences": len(batch.sequences),
        "speculating": eviction.speculating,
        "mid_prefill": eviction.mid_prefill,
        "scales": scales,
        "states": states,
    }
    return description, tensors


def _write(
    file: IO[bytes], description: str, tensors: dict[str, torch.Tensor], stores: list[Store]
) -> None:
    """A layer at a time. The safetensors package would need a second copy of the whole cache."""
    tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].itemsize))  # so, aligned
    entries = [(name, own.dtype, [*own.shape], own.nbytes) for name, own in tensors.items()]
    sizes = [store._export_sizes() for store in stores]
    entries += [(f"store.{i}", torch.uint8, [sum(own)], sum(own)) for i, own in enumerate(sizes)]
    metadata = {_VERSION_KEY: str(VERSION), _DESCRIPTION_KEY: description}
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name, dtype, shape, size in [*entries, ("checksum", torch.uint8, [32], 32)]:
        header[name] = {"dtype": _TYPES[dtype], "shape": shape, "data_offsets": [end, end + size]}
        end += size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    file.writelines(bytes_of(own).data for own in tensors.values())
    buffer = torch.empty(max(map(max, sizes)), dtype=torch.uint8)
    for number, store in enumerate(stores):
        for layer, size in enumerate(sizes[number]):
            store._export(layer, buffer.data_ptr(), size)
            tensors.setdefault(f"store.{number}", buffer[:_STORE_FRONT].clone())
            file.write(bytes_of(buffer[:size]).data)
            # This starts the disk's work, which goes on beside the next layer's.
            os.posix_fadvise(file.fileno(), file.tell() - size, size, os.POSIX_FADV_DONTNEED)
    file.write(_checksum(description, tensors))


def save_cache(cache: object, path: str | os.PathLike[str]) -> None:
    if not isinstance(cache, StoredCache):
        raise ArgumentError(f"the cache is a {type(cache).__name__} that kvskim has not filled")
    batch, seen = cache.batch, cache.batch.seen
    batch.check_open()
    cache.check_idle()
    if not seen:
        raise ArgumentError("the cache is empty")
    if any(type(sequence) is not Sequence for sequence in batch.sequences):
        raise UnsupportedError("kvskim cannot save a cache whose rows are on a GPU")
    if not batch.settings.cache_is_whole:
        raise UnsupportedError("kvskim cannot save this cache: its model keeps state outside it")
    if (decoder := cache.decoder()) is None:
        raise ArgumentError("the cache's model has been deleted; save the cache before that")
    description, tensors = _take_apart(cache)
    text = json.dumps(description | {"model": identify(decoder)})
    with _replacing(path) as file:
        _write(file, text, tensors, [sequence.store for sequence in batch.sequences])
        if cache.in_pass or batch.seen != seen:
            raise UnsupportedError("another thread used the cache while it was being saved")


# ---- Loading ----


def _read(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """The tensors are mapped, and not yet in memory."""
    if Path(path).exists() and not Path(path).is_file():
        raise ArgumentError("it is not a file")
    open(path, "rb").close()  # safetensors calls any failure a missing file
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if (version := metadata.get(_VERSION_KEY)) is None:
                raise ArgumentError("it is not a cache from kvskim.save")
            if version != str(VERSION):
                raise UnsupportedError(
                    f"{path} has format version {version}, and this kvskim reads up to {VERSION}; "
                    "upgrade kvskim"
                )
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
    except SafetensorError as error:
        raise ArgumentError(f"it is damaged, or not from kvskim.save ({error})") from None
    description, given = metadata.get(_DESCRIPTION_KEY, ""), tensors.pop("checksum", None)
    if given is None or bytes_of(given).tobytes() != _checksum(description, tensors):
        raise ArgumentError("it is damaged")
    return json.loads(description), tensors


def _keeper_of(policy: dict[str, Any]) -> tuple[list[str], bool] | None:
    """Policies that keep every token can take over from each other. The library checks the rest."""
    name = re.findall(r"^\w+|,base=\w+", policy["text"])
    return (name, policy["scorer"]) if policy["evicts"] else None


def _put_together(
    description: dict[str, Any], tensors: dict[str, torch.Tensor], settings: Settings
) -> StoredCache:
    cache = StoredCache.adopt(DynamicCache(), settings)
    batch, eviction, seen = cache.batch, cache.eviction, description["positions"]
    eviction.speculating = description["speculating"]
    eviction.mid_prefill = description["mid_prefill"]
    eviction.token_ids = tensors["token_ids"].tolist()
    for layer in batch.layers.values():
        layer.seen = seen
    for number in range(description["sequences"]):
        sequence, stored = Sequence(settings, len(batch.layers)), tensors[f"store.{number}"]
        sequence.join(settings, prefill=False)
        sequence.store._import(settings.policy.text, stored.data_ptr(), stored.nbytes)
        sequence.padding = tensors[f"padding.{number}"].tolist()
        for key, scale in description["scales"].items():
            if (queries := tensors.get(f"queries.{number}.{key}")) is not None:
                sequence.windows[int(key)] = window = QueryWindow(SCORER_QUERIES)
                window.add(queries, {"scale": scale})
        batch.sequences.append(sequence)
    for key, own in description["states"].items():
        index, state = map(int, key.split("."))
        linear: Any = cache.layers[index]
        if own["recording"]:
            linear.activate_past_recording()
        if (conv := tensors.get(f"conv.{key}")) is not None:
            linear.lazy_initialization(conv, state_idx=state, conv_kernel_size=own["kernel"])
            linear.conv_states[state] = conv.clone()
        if (recurrent := tensors.get(f"recurrent.{key}")) is not None:
            linear.lazy_initialization(recurrent_states=recurrent, state_idx=state)
            linear.recurrent_states[state].copy_(recurrent)
        linear.has_previous_state[state] = own["started"]
        if hasattr(linear, "cumulative_length_linear"):  # the oldest transformers has none
            linear.cumulative_length_linear.fill_(seen)
    batch.record_memory()
    return cache


@contextmanager
def _failing_with(start: str) -> Iterator[None]:
    try:
        yield
    except ArgumentError as error:
        raise ArgumentError(f"{start}: {error}") from None


def load_cache(path: str | os.PathLike[str], model: torch.nn.Module) -> StoredCache:
    decoder, failure = decoder_of(unwrap(model)), f"cannot load {path}"
    if decoder.device.type != "cpu":
        raise UnsupportedError(f"the model is on {decoder.device}; a cache loads only on the CPU")
    with _failing_with(failure):
        description, tensors = _read(path)
        if differs := difference(description["model"], identify(decoder)):
            raise ArgumentError(f"it was saved from {description['model']['name']}, {differs}")
    saved = description["policy"]
    origin = f"saved under '{saved['text']}'{' with a scorer' * saved['scorer']}"
    with _failing_with(f"{failure}, which was {origin}"):
        settings = settings_of(model)
        own = _policy_of(settings)
        goes_on = f"'{own['text']}'{' with a scorer' * own['scorer']}"
        if _keeper_of(saved) != _keeper_of(own):
            raise ArgumentError(
                f"the model has {goes_on}; enable the policy that it was saved under"
            )
        cache = _put_together(description, tensors, settings)
    if own != saved:
        warnings.warn(f"{path} was {origin}, and goes on under {goes_on}", stacklevel=3)
    cache.decoder = weakref.ref(decoder)
    return cache
