"""skim on real weights."""

from unittest.mock import patch

import kvskim
import pytest
import torch
from conftest import LETTERS, PACKED_ERROR, feed, generate, relative_error, tiny, tokens
from kvskim._transformers.sequence import Sequence
from transformers import DynamicCache

# Too few pages for a head to be sampled and found flat, so every step needs its proof.
PROMPT, NEW, LAYERS = 800, 24, 30


class Auditor:
    """Repeats each step on values that are one-hot in their position, which shows the rows read."""

    def __init__(self, policy):
        self.store, self.attend = kvskim.Store(policy, layers=LAYERS), Sequence.attend
        self.one_hot = torch.eye(PROMPT + NEW, dtype=torch.float16)
        self.left_out = []

    def watch(self, sequence, layer, queries, keys, *others):
        result = self.attend(sequence, layer, queries, keys, *others)
        queries, keys, rows = queries[0], keys[0], sequence.store.rows(layer)
        heads, length, width = rows.keys.shape
        self.store.append(
            layer, keys, self.one_hot[length - keys.shape[1] : length].expand(heads, -1, -1)
        )
        if queries.shape[1] == 1:
            shown = self.store.attend(layer, queries)[..., :length].reshape(heads, -1, length)
            same_rows = (shown @ torch.from_numpy(rows.values)).view(result.shape)
            torch.testing.assert_close(result, same_rows, atol=1e-4, rtol=1e-4)
            logits = (
                queries.view(heads, -1, width).double() @ torch.from_numpy(rows.keys).double().mT
            )
            weights = (logits * width**-0.5).softmax(-1)
            self.left_out.append(float((weights * (shown == 0)).sum(-1).max()))
        return result


@pytest.mark.once
@pytest.mark.parametrize("limit", [0.01, 0.2])
def test_the_certificate_holds_at_every_step_of_a_generation(real_model, tokenizer, limit):
    policy = f"skim,certify={limit}"
    ids = tokenizer(LETTERS[:6000], return_tensors="pt").input_ids[:, :PROMPT]
    kvskim.enable(real_model, policy)
    auditor = Auditor(policy)
    with patch.object(Sequence, "attend", autospec=True, side_effect=auditor.watch):
        generate(real_model, ids, new=NEW, eos_token_id=None)
    counted = kvskim.counters(real_model)
    assert len(auditor.left_out) == (NEW - 1) * LAYERS
    assert limit / 10 < max(auditor.left_out) <= counted["certified_bound"] <= limit
    assert counted["sparse_steps"] > counted["decode_steps"] / 2


def test_a_crop_loses_no_rows_that_skim_can_recall(recwarn, tmp_path):
    model, cache, ids = tiny(), DynamicCache(), tokens(600)
    precise = "gamma=0.9999,key_bits=6,value_bits=6"
    kvskim.enable(model, f"knorm,budget=30,recall=skim,{precise},archive={tmp_path}")
    feed(model, ids[:, :599], cache)
    expected = feed(tiny(), ids, None)
    assert 0 < relative_error(feed(model, ids[:, 599:], cache), expected[:, 599:]) < PACKED_ERROR
    assert kvskim.counters(model)["rows_recalled"] > 0
    cache.crop(-50)
    torch.testing.assert_close(
        feed(model, ids[:, 550:], cache), expected[:, 550:], atol=2e-4, rtol=0
    )
    assert not recwarn
