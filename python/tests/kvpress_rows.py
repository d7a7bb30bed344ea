"""Runs in kvpress's environment: MODEL TOKENS RATIO OUTPUT. Saves the positions that it keeps."""

import sys
from unittest import mock

import kvpress
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

REPLAYED_TOKENS, CHUNK_TOKENS = 300, 128
PRESSES = {
    "snapkv": kvpress.SnapKVPress,
    "pyramidkv": kvpress.PyramidKVPress,
    "knorm": kvpress.KnormPress,
    "streaming": kvpress.StreamingLLMPress,
    "keydiff": kvpress.KeyDiffPress,
    "expected": kvpress.ExpectedAttentionPress,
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


@torch.no_grad()
def kvzip_scores(model, ids, ratio):
    """It only masks rows, so its scores are taken. With no template it replays every token."""
    tokenizer, scores = AutoTokenizer.from_pretrained(model.name_or_path), []
    tokenizer.chat_template = None
    press = kvpress.KVzipPress(compression_ratio=ratio, chunk_size=CHUNK_TOKENS)
    press.compress_post = lambda _: scores.append(press.score_val[:, 0].clone())
    with mock.patch.object(AutoTokenizer, "from_pretrained", return_value=tokenizer), press(model):
        model.model(input_ids=ids, past_key_values=DynamicCache())
    return scores[0]


def main(name, tokens, ratio, output):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = torch.load(tokens)
    every, results = cached_keys(model, ids), {}
    for policy, press in PRESSES.items():
        with press(compression_ratio=float(ratio))(model):
            results[policy] = list(map(positions_of, cached_keys(model, ids), every))
    results["kvzip"] = kvzip_scores(model, ids[:, :REPLAYED_TOKENS], float(ratio))
    torch.save(results, output)


if __name__ == "__main__":
    main(*sys.argv[1:])
