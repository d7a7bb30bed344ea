"""A key-value recall task in tokens of its own.

A record is three key tokens and a value. A context is records among random filler, and a question
is a record said again, whose value the model must predict.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

KEY_TOKENS, SYMBOLS, VALUES, FILLERS = 3, 16, 64, 64
RECORD_TOKENS = KEY_TOKENS + 1
FIRST_VALUE = KEY_TOKENS * SYMBOLS
FIRST_FILLER = FIRST_VALUE + VALUES
VOCABULARY = FIRST_FILLER + FILLERS


class Case(NamedTuple):
    context: NDArray[np.int64]
    questions: NDArray[np.int64]  # [questions, RECORD_TOKENS]


def make_case(
    random: np.random.Generator, tokens: int, records: int, questions: int, symbols: int = SYMBOLS
) -> Case:
    """The fewer `symbols` each key token is drawn from, the more alike the keys are."""
    digits = np.unravel_index(
        random.choice(symbols**KEY_TOKENS, records, replace=False), KEY_TOKENS * [symbols]
    )
    keys = [place * SYMBOLS + random.permutation(SYMBOLS)[own] for place, own in enumerate(digits)]
    table = np.stack([*keys, FIRST_VALUE + random.integers(VALUES, size=records)], 1)
    context = FIRST_FILLER + random.integers(FILLERS, size=(tokens // RECORD_TOKENS, RECORD_TOKENS))
    context[random.choice(len(context), records, replace=False)] = table
    return Case(context.ravel(), table[np.resize(random.permutation(records), questions)])
