"""Answers a question on a document while keeping a quarter of its KV cache."""

from pathlib import Path

import kvskim
from transformers import pipeline

chat = pipeline("text-generation", "HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")
kvskim.enable(chat.model, "snapkv,keep=0.25")

document = Path(__file__).with_name("letters.txt").read_text()[:5500]
question = "What is the first name of the sister that this letter is written to?"
prompt = [{"role": "user", "content": f"{document}\n\n{question}"}]
print(chat(prompt, max_new_tokens=30, do_sample=False)[0]["generated_text"][-1]["content"])
print(f"{kvskim.counters(chat.model)['bytes_resident'] / 1e6:.1f} MB of cache")
