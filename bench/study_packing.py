"""Compares ways to code keys, on rows and queries that a model makes from real text.

Prints the error of attention's output in percent, as a mean over heads, queries and layers.
"""

import argparse
import math
import random
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

PAGE, WINDOW = 64, 128
TOKENS, QUERIES, QUERY_STEP = 8192, 64, 6
ROOM_FOR_FACTS = 700


class Layer(NamedTuple):
    queries: Tensor  # [KV heads, group * QUERIES, width], scaled
    keys: Tensor
    values: Tensor


def with_facts(encode: Callable[[str], list[int]], text: str) -> list[int]:
    """Prose with 16 look-alike facts in it, of which the end repeats half."""
    draw = random.Random(1)
    ids = encode(text[20000 : 20000 + 6 * TOKENS])[: TOKENS - ROOM_FOR_FACTS]
    firsts = ["amber", "quiet", "broken", "swift"]
    seconds = ["fox", "lamp", "river", "stone", "gate"]
    facts = [
        f"The secret number of {draw.choice(firsts)}-{draw.choice(seconds)}-{number} "
        f"is {draw.randrange(10**6, 10**7)}."
        for number in range(16)
    ]
    for fact in facts:
        place = draw.randrange(100, len(ids) - 300)
        ids[place:place] = encode(f" {fact} ")
    for fact in draw.sample(facts, 8):
        ids += encode(f"\n{fact}")
    return ids


def record(name: str, text: str) -> list[Layer]:
    layers = []

    def attend(
        module: Any, queries: Tensor, keys: Tensor, values: Tensor, mask: Any, **options: Any
    ) -> tuple[Tensor, None]:
        scale = options["scaling"]
        sampled = queries[0, :, -QUERIES * QUERY_STEP :: QUERY_STEP].float() * scale
        grouped = sampled.reshape(keys.shape[1], -1, keys.shape[3])
        layers.append(Layer(grouped, keys[0].half(), values[0].half()))
        result = torch.nn.functional.scaled_dot_product_attention(
            queries, keys, values, is_causal=True, scale=scale, enable_gqa=True
        )
        return result.transpose(1, 2).contiguous(), None

    AttentionInterface.register("recording", attend)
    encode = partial(AutoTokenizer.from_pretrained(name).encode, add_special_tokens=False)
    model = AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.bfloat16, attn_implementation="recording"
    )
    with torch.no_grad():
        model.base_model(torch.tensor([with_facts(encode, text)]), use_cache=False)
    return layers


def on_grid(numbers: Tensor, low: Tensor, step: Tensor, bits: int) -> Tensor:
    step = step.clamp(min=1e-9)
    return low + ((numbers - low) / step).round().clamp(0, 2**bits - 1) * step


def by_channel(rows: Tensor, bits: int, grid: str) -> Tensor:
    """A grid for each page and channel."""
    pages = rows.unflatten(1, (-1, PAGE))
    low, high = pages.amin(2, keepdim=True), pages.amax(2, keepdim=True)
    step = (high - low) / (2**bits - (grid == "ends"))
    if grid == "bins":
        low = low + step / 2
    if grid == "powers of two":
        step = step.clamp(min=1e-7).log2().ceil().exp2()
        step = torch.where((high / step).round() - (low / step).round() >= 2**bits, 2 * step, step)
        low = (low / step).round() * step
    return on_grid(pages, low, step, bits).flatten(1, 2)


def measure(layer: Layer) -> Iterator[tuple[str, float]]:
    queries, keys, values = layer.queries, layer.keys.float(), layer.values.float()
    tokens = torch.arange(keys.shape[1])
    own = tokens[-QUERIES * QUERY_STEP :: QUERY_STEP].repeat(queries.shape[1] // QUERIES)[:, None]
    logits = (queries @ keys.mT).masked_fill(tokens > own, -math.inf)
    exact = logits.softmax(-1) @ values
    whole = len(tokens) // PAGE * PAGE
    packed = (tokens >= PAGE) & (tokens < (own - WINDOW) // PAGE * PAGE)

    for grid in ("ends", "bins", "powers of two"):
        for bits in (4, 5, 6):
            coded = torch.cat([by_channel(keys[:, :whole], bits, grid), keys[:, whole:]], 1)
            got = torch.where(packed, queries @ coded.mT, logits).softmax(-1) @ values
            errors = (got - exact).norm(dim=-1) / exact.norm(dim=-1)
            yield f"keys, {bits} bits, {grid}", 100 * float(errors.mean())
    shares = (logits.softmax(-1) * packed).unflatten(1, (-1, QUERIES)).mean(1)[..., :whole]
    for unit in (1, 16, PAGE):
        lightest = shares.unflatten(-1, (-1, unit)).sum(-1).sort(-1).values.cumsum(-1)
        yield f"% to read for 0.97, by {unit} rows", 100 * float((lightest > 0.03).float().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("models", nargs="+", help="names on Hugging Face")
    arguments = parser.parse_args()
    columns: dict[str, list[float]] = defaultdict(list)
    for name in arguments.models:
        layers = record(name, arguments.file.read_text())
        by_layer = [dict(measure(layer)) for layer in layers[1::3]]
        for line in by_layer[0]:
            columns[line].append(statistics.mean(layer[line] for layer in by_layer))
    for line, figures in columns.items():
        print(f"{line:34}", *(f"{figure:7.2f}" for figure in figures))


if __name__ == "__main__":
    main()
