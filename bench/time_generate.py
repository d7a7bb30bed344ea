"""Times a prompt and greedy steps in a Python host on the CPU, in turns with stock.

A setting is a policy, or in kvpress's environment a press, as in SnapKVPress,keep=0.125.
Each cell goes to stderr as it is measured, and all to stdout as JSON, for bench/record.py.
"""

import argparse
import copy
import ctypes
import inspect
import json
import os
import random
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext, redirect_stdout
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from vllm_server import SETTINGS

Decoder = Callable[[list[int], int], Iterator[None]]  # it yields after each new token

# Two layers of thin random weights, so that attention and each call's overhead show.
THIN = {"num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 256, "vocab_size": 384}
THIN |= {"max_position_embeddings": 2**17, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
HEADS = ("num_attention_heads", "num_key_value_heads", "head_dim")
LINEAR = {"full_attention_interval": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
# gpt-oss, Llama 3 and Phi have a quarter of their heads, as one of four ranks would.
SHAPES: dict[str, tuple[str, tuple[int, int, int], dict[str, Any]]] = {
    # First, since vLLM's first engine makes the process groups, and experts need one more.
    "gpt-oss": ("gpt_oss", (16, 2, 64), {"num_local_experts": 4}),
    "qwen3.5": ("qwen3_5_text", (16, 2, 256), LINEAR),
    "gemma-4": ("gemma4_text", (8, 1, 256), {"hidden_size_per_layer_input": 0}),
    "llama-3": ("llama", (8, 2, 128), {}),
    "phi": ("llama", (8, 8, 96), {}),
    "mla": ("deepseek_v3", (16, 16, 64), {"q_lora_rank": None}),
}
CHUNK = 512  # of a prompt, where attention would form its whole matrix
SHORT_TOKENS, SHORT_ROUNDS, SHORT_REPLY = 1024, 21, 12
LONG_REPLY = 48  # so that the median step follows vestige's calibration


def memory(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def resident() -> int:
    """Freed activations that malloc still holds are no setting's doing."""
    ctypes.CDLL(None).malloc_trim(0)
    return memory("VmRSS")


def save_shape(name: str, folder: str) -> str:
    family, heads, others = SHAPES[name]
    settings = THIN | dict(zip(HEADS, heads, strict=True)) | others
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    transformers.ByT5Tokenizer().save_pretrained(folder)
    return folder


@torch.no_grad()
def decode(model: Any, press: Any, ids: list[int], new: int) -> Iterator[None]:
    """Not `generate`, which cannot take turns, and whose positions are wrong after a press."""
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    run = partial(model, logits_to_keep=1, **{name: transformers.DynamicCache(config=model.config)})
    kind, is_mla = model.config._attn_implementation, hasattr(model.config, "kv_lora_rank")
    chunk = CHUNK if kind == "eager" or (kind == "sdpa" and is_mla) else len(ids)
    with press(model) if press else nullcontext():
        for piece in torch.tensor([ids]).split(chunk, 1):
            logits = run(piece).logits
    yield
    for position in range(len(ids), len(ids) + new - 1):
        logits = run(logits.argmax(-1), position_ids=torch.tensor([[position]])).logits
        yield


@lru_cache(1)
def pretrained(path: str, dtype: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(path, dtype=dtype)


def in_transformers(path: str, dtype: str, setting: str, length: int) -> Decoder:
    """The settings share their weights, since where those lie moves a step by a few percent."""
    stock, press = pretrained(path, dtype), None
    model = copy.deepcopy(stock, {id(own): own for own in stock.parameters()})
    name, _, keep = setting.partition(",keep=")
    if name.endswith("Press"):
        import kvpress

        press = getattr(kvpress, name)(1 - float(keep))
    elif setting != "stock":
        import kvskim

        kvskim.enable(model, setting)
    return partial(decode, model, press)


@cache  # an engine that is freed ends the process group of all
def in_vllm(path: str, dtype: str, setting: str, length: int) -> Decoder:
    """In this process, since each new one takes long to import vLLM."""
    os.environ.update(SETTINGS, VLLM_ENABLE_V1_MULTIPROCESSING="0", KVSKIM_POLICY="")
    import vllm
    from kvskim._vllm.config import POLICY_KEY, WORKER
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.selector import _cached_get_attn_backend

    AttentionBackendEnum.CPU_ATTN.clear_override()  # that of an earlier engine's worker
    _cached_get_attn_backend.cache_clear()
    ours = {"worker_cls": WORKER, "additional_config": {POLICY_KEY: setting}}
    engine = vllm.LLM(
        path,
        dtype=dtype,
        max_model_len=length,
        max_num_seqs=1,
        kv_cache_memory_bytes=2**27,
        enforce_eager=True,
        enable_prefix_caching=False,
        skip_tokenizer_init=True,
        **({} if setting == "stock" else ours),
    ).llm_engine

    def decoder(ids: list[int], new: int) -> Iterator[None]:
        sampling = vllm.SamplingParams(temperature=0, max_tokens=new, ignore_eos=True)
        engine.add_request(str(time.monotonic_ns()), {"prompt_token_ids": ids}, sampling)
        while engine.has_unfinished_requests():
            if engine.step():
                yield

    return decoder


@dataclass
class Entrant:
    setting: str
    decoder: Decoder
    prompts: list[float] = field(default_factory=list)
    steps: list[float] = field(default_factory=list)
    megabytes: dict[str, float] = field(default_factory=dict)  # what a long prompt added


def seconds(run: Iterator[None]) -> float:
    start = time.perf_counter()
    next(run)
    return time.perf_counter() - start


def take_turns(entrants: list[Entrant], ids: list[int]) -> None:
    """Step by step, so that a change in the machine's speed reaches all."""
    new = SHORT_REPLY if len(ids) < SHORT_TOKENS else LONG_REPLY
    runs = [(own, own.decoder(ids, new)) for own in random.sample(entrants, len(entrants))]
    for own, run in runs:
        if len(ids) < SHORT_TOKENS:  # trimming the heap would slow it
            own.prompts.append(seconds(run))
            continue
        before = resident()
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        own.prompts.append(seconds(run))
        sizes = {"resident_mb": resident(), "peak_mb": memory("VmHWM")}
        own.megabytes = {name: round((size - before) / 1e6) for name, size in sizes.items()}
    for own, run in (new - 1) * runs:
        own.steps.append(seconds(run))
    for _, run in runs:
        list(run)


def figures(part: str, own: list[float], stock: list[float]) -> dict[str, float]:
    speeds = (theirs / ours for ours, theirs in zip(own, stock, strict=True))
    return {
        f"{part}_ms": round(1e3 * statistics.median(own), 2),
        f"{part}_speed": round(statistics.median(speeds), 3),
    }


def compare(decoders: list[tuple[str, Decoder]], ids: list[int]) -> Iterator[dict[str, Any]]:
    """The first is stock. A speed is over its own, and the median of all turns."""
    take_turns([Entrant(*own) for own in decoders], ids[:128])  # to warm up
    entrants = [Entrant(*own) for own in decoders]
    for _ in range(SHORT_ROUNDS if len(ids) < SHORT_TOKENS else 1):
        take_turns(entrants, ids)
    for own in entrants:
        yield {
            "tokens": len(ids),
            "setting": own.setting,
            **figures("prompt", own.prompts, entrants[0].prompts),
            **figures("step", own.steps, entrants[0].steps),
            **own.megabytes,
        }


def sweep(options: argparse.Namespace, folder: str) -> Iterator[dict[str, Any]]:
    load, longest = in_vllm if options.host == "vllm" else in_transformers, max(options.tokens)
    for model in options.models:
        if load is in_vllm and model == "mla":
            continue  # kvskim refuses it
        path = save_shape(model, f"{folder}/{model}") if model in SHAPES else model
        tokenizer = transformers.AutoTokenizer.from_pretrained(path)
        ids = tokenizer.encode(options.text.read_text(), truncation=True, max_length=longest)
        for dtype in options.dtypes:
            if load is in_vllm and (model, dtype) == ("qwen3.5", "float32"):
                continue  # vLLM refuses it
            settings = ["stock", *options.settings]
            decoders = [(own, load(path, dtype, own, longest + 2 * LONG_REPLY)) for own in settings]
            for tokens in options.tokens:
                for cell in compare(decoders, ids[:tokens]):
                    yield {"host": options.host, "model": model, "dtype": dtype} | cell


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("host", choices=["transformers", "kvpress", "vllm"])
    parser.add_argument("text", type=Path)
    parser.add_argument("--models", nargs="+", default=list(SHAPES), help="shapes, or on the hub")
    parser.add_argument("--settings", nargs="+", default=["dense"], help="stock is a control")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--tokens", nargs="+", type=int, default=[32, 8192])
    options, cells = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        for cell in sweep(options, folder):
            print(*(f"{name}={value}" for name, value in cell.items()), flush=True)
            cells.append(cell)
    print(json.dumps(cells))


if __name__ == "__main__":
    main()
