"""The gate's own test, on real weights: it passes exact attention, and fails what does harm.

`make test-gate` runs this, and nothing else does.
"""

import json

import pytest
from conftest import KVSKIM, ROOT, run

pytestmark = pytest.mark.gate


def judge(name, *options):
    """Contexts and results stay in eval's usual folder, so a second run of one build is quick."""
    model = run(ROOT / "scripts" / "model.sh", name, timeout=None).stdout.strip()
    command = [KVSKIM, "eval", "-m", model, *options, "--seed", "7", "--no-timing", "--json"]
    return json.loads(run(*command, timeout=None).stdout)["policies"]


def test_exact_attention_passes_on_a_model_that_rounding_unsettles():
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    skim, control = judge(name, "--contexts", "5", "-p", "skim", "--beside", "f16")
    assert (control["verdict"], control["reasons"]) == ("pass", [])
    assert control["near_ties"]["lost"] > 0
    assert skim["verdict"] == "pass" and skim["share_read"] < 1 / 3


def test_moira_fails():
    (moira,) = judge("ibm-granite/granite-4.0-350m", "--contexts", "1", "-p", "moira")
    assert moira["verdict"] == "fail" and moira["kept"]["high"] < 0.98
    assert moira["answer_kl_above_stock"]["low"] > 0.01


def test_a_q4_0_cache_fails():
    options = ["--contexts", "1", "-p", "skim", "--beside", "q4_0"]
    skim, cache = judge("HuggingFaceTB/SmolLM3-3B", *options)
    assert cache["verdict"] == "fail" and skim["verdict"] == "too-few-cases"
    assert cache["kept"]["count"] > cache["near_ties"]["right"], "it words its replies freely"
