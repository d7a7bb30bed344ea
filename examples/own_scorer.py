"""Ranks rows by a function of your own, under kvskim's budgets, graph decay and store."""

from pathlib import Path

import kvskim
import torch
from transformers import pipeline


def contribution(layer: kvskim.ScorerInput) -> torch.Tensor:
    """The most attention that any recent query gave a row, times the length of its value."""
    heads, _, width = layer.keys.shape
    queries = layer.queries[:, -16:].reshape(heads, -1, width)
    logits = layer.scale * queries @ layer.keys.mT
    logits.masked_fill_(layer.positions[:, None] < 0, -torch.inf)
    attention = logits.softmax(-1).amax(1)
    scores = attention * layer.values.norm(dim=-1)
    # A word of several tokens is of use only whole.
    return torch.max_pool1d(scores, kernel_size=7, stride=1, padding=3)


chat = pipeline("text-generation", "HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")
kvskim.enable(chat.model, "graphkv,base=knorm,keep=0.25,sinks=4,window=32", scorer=contribution)

document = Path(__file__).with_name("letters.txt").read_text()[:5500]
question = "What is the first name of the sister that this letter is written to?"
prompt = [{"role": "user", "content": f"{document}\n\n{question}"}]
print(chat(prompt, max_new_tokens=30, do_sample=False)[0]["generated_text"][-1]["content"])
print(f"{kvskim.counters(chat.model)['bytes_resident'] / 1e6:.1f} MB of cache")
