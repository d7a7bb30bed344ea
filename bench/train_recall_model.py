"""Trains a two-layer Kimi Linear, one KDA layer and one NoPE-MLA layer, on recall_task.py."""

import argparse
import math
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from recall_task import KEY_TOKENS, RECORD_TOKENS, SYMBOLS, VOCABULARY, make_case
from transformers import KimiLinearConfig, KimiLinearForCausalLM
from transformers.models.kimi_linear import modeling_kimi_linear

# Rows are 128 + 16 wide, a quarter of Kimi Linear's. The linear layer's state is too small to
# hold the records, so answers must come through attention.
SHAPE: dict[str, Any] = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "mlp_layer_types": ["dense", "dense"],
    "linear_num_heads": 6,
    "linear_head_dim": 16,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "kv_lora_rank": 128,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
    "initializer_range": 0.08,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}


class Stage(NamedTuple):
    steps: int
    batch: int
    tokens: int
    questions: int
    likeness: float  # of keys: the chance that they are drawn from the fewest symbols
    rate: float
    trains_linear_layer: bool  # its backward pass is slow on long contexts


STAGES = [
    Stage(700, 32, 32, 8, 0.1, 2e-3, True),
    Stage(500, 12, 128, 32, 0.3, 2e-3, True),
    Stage(300, 2, 1024, 128, 0.3, 1e-3, False),
    Stage(50, 1, 4096, 256, 0.3, 3e-4, False),
]


def make_batch(random: np.random.Generator, stage: Stage) -> torch.Tensor:
    sequences = []
    for _ in range(stage.batch):
        most = stage.tokens // RECORD_TOKENS
        records = most if random.random() < 0.75 else round(most ** random.random())
        fewest = math.ceil(records ** (1 / KEY_TOKENS))
        symbols = min(fewest + int(random.geometric(stage.likeness)) - 1, SYMBOLS)
        case = make_case(random, stage.tokens, records, stage.questions, symbols)
        sequences.append(np.append(case.context, case.questions))
    return torch.from_numpy(np.stack(sequences))


def train(model: Any, random: np.random.Generator, stage: Stage) -> None:
    for part in (model.model.embed_tokens, model.model.layers[0]):
        part.requires_grad_(stage.trains_linear_layer)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), weight_decay=0.01)
    answers = torch.arange(stage.questions) * RECORD_TOKENS + stage.tokens + KEY_TOKENS
    start = time.monotonic()
    for step in range(1, stage.steps + 1):
        optimizer.param_groups[0]["lr"] = stage.rate * min(
            step / 30, 1, 3.1 - 3 * step / stage.steps
        )
        ids = make_batch(random, stage)
        logits = model(ids, logits_to_keep=answers - 1, use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.mT, ids[:, answers])
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        if step % 50 == 0:
            right = (logits.argmax(-1) == ids[:, answers]).float().mean()
            print(
                f"{stage.tokens} tokens, step {step}, {time.monotonic() - start:.0f} s: "
                f"loss {loss.item():.3f}, {right:.0%} right",
                file=sys.stderr,
            )


def start_as_short_memory(linear: Any) -> None:
    """The layer then passes on the last four tokens, without which no lookup is learnt in time."""
    torch.nn.init.constant_(linear.forget_gate.dt_bias, 3)
    torch.nn.init.constant_(linear.conv1d.weight, 0.5)
    linear.k_proj.load_state_dict(linear.q_proj.state_dict())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.manual_seed(options.seed)
    torch.set_flush_denormal(True)
    # The same function in shorter chunks, which is several times faster without a GPU.
    chunked = modeling_kimi_linear.chunk_kimi_delta_attention
    modeling_kimi_linear.chunk_kimi_delta_attention = partial(chunked, chunk_size=8)
    model, random = (
        KimiLinearForCausalLM(KimiLinearConfig(**SHAPE)),
        np.random.default_rng(options.seed),
    )
    start_as_short_memory(model.model.layers[0].self_attn)
    for stage in STAGES:
        train(model, random, stage)
    model.save_pretrained(options.folder)


if __name__ == "__main__":
    main()
