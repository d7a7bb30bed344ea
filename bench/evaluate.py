"""Runs kvskim.evaluate on a model from Hugging Face, in f32, and prints its report as JSON."""

import argparse
import json

import kvskim
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("-p", "--policy", action="append", required=True)
    parser.add_argument("-l", "--length", type=int)
    parser.add_argument("--contexts", type=int)
    parser.add_argument("--tasks")
    parser.add_argument("--order")
    options = vars(parser.parse_args())
    name, policies = options.pop("model"), options.pop("policy")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    print(json.dumps(kvskim.evaluate(model, tokenizer, policies, timing=False, **options)))


if __name__ == "__main__":
    main()
