"""Runs in kvpress's environment: MODEL TOKENS RATIO OUTPUT. Saves the positions that it keeps."""

import sys

import kvpress
import torch
from transformers import AutoModelForCausalLM, DynamicCache

PRESSES = {
    "snapkv": kvpress.SnapKVPress,
    "pyramidkv": kvpress.PyramidKVPress,
    "knorm": kvpress.KnormPress,
    "streaming": kvpress.StreamingLLMPress,
    "keydiff": kvpress.KeyDiffPress,
}


@torch.no_grad()
def cached_keys(model, ids):
    cache = DynamicCache()
    model.model(ids, past_key_values=cache)
    return [layer.keys[0] for layer in cache.layers]


def positions_of(kept, every):
    """It does not say which rows it kept, so they are found among all by their numbers."""
    positions = []
    for own, rows in zip(kept.numpy(), every.numpy(), strict=True):
        places = {row.tobytes(): position for position, row in enumerate(rows)}
        positions.append([places[row.tobytes()] for row in own])
    return torch.tensor(positions)


def main(name, tokens, ratio, output):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = torch.load(tokens)
    every, results = cached_keys(model, ids), {}
    for policy, press in PRESSES.items():
        with press(compression_ratio=float(ratio))(model):
            results[policy] = list(map(positions_of, cached_keys(model, ids), every))
    torch.save(results, output)


if __name__ == "__main__":
    main(*sys.argv[1:])
