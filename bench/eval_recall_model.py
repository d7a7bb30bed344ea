"""Retrieval on train_recall_model.py's model, with the question after the cut, as a JSON table."""

import argparse
import json
import logging
from pathlib import Path
from typing import Any

import kvskim
import numpy as np
import torch
from numpy.typing import NDArray
from recall_task import FILLERS, FIRST_FILLER, KEY_TOKENS, RECORD_TOKENS, Case, make_case
from transformers import AutoModelForCausalLM, DynamicCache

TOKENS, RATIOS = 4096, (8, 32, 128)
LEAD_TOKENS = 16  # of filler before a single question, so that it meets the calibrated trigger
LOOK_ALIKE_QUESTIONS = 28
POLICIES = {
    "`dense`": "dense",
    "`vestige`": "vestige,keep=1/{}",
    "Its first tier alone": "vestige,recall=none,keep=1/{}",
    "`random`": "random,sinks=4,keep=1/{}",
    "`snapkv`": "snapkv,keep=1/{}",
}


@torch.inference_mode()
def answer(model: Any, case: Case, lead: NDArray[np.int64]) -> list[bool]:
    cache = DynamicCache(config=model.config)
    model.model(torch.from_numpy(case.context)[None], cache=cache)
    guesses = [
        int(model(torch.tensor([[token]]), cache=cache).logits.argmax())
        for token in np.append(lead, case.questions)
    ]
    answers = guesses[len(lead) + KEY_TOKENS - 1 :: RECORD_TOKENS]
    return list(np.equal(answers, case.questions[:, -1]))


def cell(model: Any, policy: str, cases: list[Case], lead: NDArray[np.int64]) -> str:
    """The right answers at each ratio that the policy takes."""
    counts = []
    for own in dict.fromkeys(map(policy.format, RATIOS)):
        kvskim.enable(model, own)
        counts.append(sum(right for case in cases for right in answer(model, case, lead)))
    return ", ".join(map(str, counts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--contexts", type=int, default=24)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    logging.getLogger("kvskim").disabled = True
    random = np.random.default_rng(options.seed)
    model = AutoModelForCausalLM.from_pretrained(options.folder)
    lead = FIRST_FILLER + random.integers(FILLERS, size=LEAD_TOKENS)
    single = [make_case(random, TOKENS, 1, 1) for _ in range(options.contexts)]
    records = TOKENS // RECORD_TOKENS
    alike = [make_case(random, TOKENS, records, LOOK_ALIKE_QUESTIONS) for _ in single[::3]]
    heading = [
        "Right at `keep` of " + ", ".join(f"1/{ratio}" for ratio in RATIOS),
        f"One record among filler, of {len(single)}",
        f"{records:,} look-alike records, of {len(alike) * LOOK_ALIKE_QUESTIONS}",
    ]
    rows = [
        [name, cell(model, policy, single, lead), cell(model, policy, alike, lead[:0])]
        for name, policy in POLICIES.items()
    ]
    print(json.dumps([heading, *rows]))


if __name__ == "__main__":
    main()
