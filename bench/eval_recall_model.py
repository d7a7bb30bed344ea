"""Retrieval under each policy on train_recall_model.py's model, with the question after the cut."""

import argparse
import logging
from collections import Counter
from pathlib import Path
from typing import Any
from unittest.mock import patch

import kvskim
import numpy as np
import torch
from kvskim._transformers.sequence import Sequence
from numpy.typing import NDArray
from recall_task import FILLERS, FIRST_FILLER, KEY_TOKENS, RECORD_TOKENS, Case, make_case
from transformers import AutoModelForCausalLM, DynamicCache

TOKENS, RATIOS = 4096, (8, 32, 128)
CALIBRATION_STEPS = 13
LOW_LIMIT = TOKENS // 16  # the share that the default limit is of 65,536 rows
LEAD_TOKENS = 16  # of filler before a single question, so that it meets the calibrated trigger
LOOK_ALIKE_QUESTIONS = 28


def at_random(layer: kvskim.ScorerInput) -> torch.Tensor:
    return torch.rand(layer.positions.shape)


def as_flags(words: Any, count: int) -> NDArray[np.bool_]:
    bits = np.array(words[: count // 64], np.uint64).view(np.uint8)
    return np.unpackbits(bits, bitorder="little").astype(bool)


class Watcher:
    """Checks each calibrated step's recalled rows against the exact logits."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.counts: Counter[str] = Counter()
        self.attend = Sequence.attend

    def watch(self, sequence: Sequence, layer: int, queries: torch.Tensor, *others: Any) -> Any:
        result, store = self.attend(sequence, layer, queries, *others), sequence.store
        info = store._describe(layer)
        if not info.closed or info.tokens <= TOKENS + CALIBRATION_STEPS:
            return result
        self.counts["steps"] += 1
        kept, recalled = as_flags(info.kept, info.closed), as_flags(info.recalled, info.closed)
        if self.limit < recalled.sum():
            self.counts["overflows"] += 1
            return result
        best = (queries[:, 0].numpy() @ store.rows(layer).keys[0].T).argmax(1)
        archived = [row for row in best if row < info.closed and not kept[row]]
        self.counts.update(
            rows=int(recalled.sum()), wanted=len(archived), found=int(recalled[archived].sum())
        )
        return result

    def cells(self) -> str:
        counts, sparse = self.counts, self.counts["steps"] - self.counts["overflows"]
        if not counts["steps"]:
            return " | | "
        recall = f"{counts['found'] / counts['wanted']:.1%}" if counts["wanted"] else ""
        rows = f"{counts['rows'] / sparse:.0f}" if sparse else ""
        return f"{recall} | {rows} | {counts['overflows'] / counts['steps']:.0%}"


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


def evaluate(model: Any, title: str, cases: list[Case], lead: NDArray[np.int64]) -> None:
    policies = ["dense", "vestige,keep=0"]
    for ratio in RATIOS:
        names = ("vestige,recall=none", "vestige", "random,sinks=4", "h2o", "snapkv")
        policies += [f"{name},keep=1/{ratio}" for name in names]
    policies += [f"vestige,limit={LOW_LIMIT}", "vestige,recall=sound"]
    print(f"\n{title}\n\n| Policy | Right | Best rows recalled | Rows a step | Overflows |")
    print("|---" * 5 + "|")
    for policy in policies:
        scorer = at_random if policy.startswith("random") else None
        kvskim.enable(model, policy.replace("random", "knorm"), scorer=scorer)
        watcher = Watcher(LOW_LIMIT if "limit" in policy else TOKENS)
        with patch.object(Sequence, "attend", autospec=True, side_effect=watcher.watch):
            right = [own for case in cases for own in answer(model, case, lead)]
        print(f"| {policy} | {sum(right)} of {len(right)} | {watcher.cells()} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--contexts", type=int, default=24)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    logging.getLogger("kvskim").disabled = True
    torch.manual_seed(options.seed)
    random = np.random.default_rng(options.seed)
    model = AutoModelForCausalLM.from_pretrained(options.folder)
    lead = FIRST_FILLER + random.integers(FILLERS, size=LEAD_TOKENS)
    single = [make_case(random, TOKENS, 1, 1) for _ in range(options.contexts)]
    evaluate(model, "One record among filler", single, lead)
    records = TOKENS // RECORD_TOKENS
    alike = [make_case(random, TOKENS, records, LOOK_ALIKE_QUESTIONS) for _ in single[::3]]
    evaluate(model, f"{records} records with look-alike keys", alike, lead[:0])


if __name__ == "__main__":
    main()
