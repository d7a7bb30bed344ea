"""The README's verdicts, on real weights. `make test-gate` runs this, and nothing else does."""

import json

import pytest
from conftest import KVSKIM, run

pytestmark = pytest.mark.gate


@pytest.fixture(scope="module")
def policies(model):
    """Contexts and results stay in eval's usual folder, so a second run of one build is quick."""
    command = [KVSKIM, "eval", "-m", model, "-p", "skim", "-p", "moira", "--no-timing", "--json"]
    return json.loads(run(*command, timeout=None).stdout)["policies"]


def test_skim_passes_while_reading_under_a_third(policies):
    skim = policies[0]
    assert (skim["verdict"], skim["reasons"]) == ("pass", [])
    assert skim["kept"]["count"] >= 200 and skim["share_read"] < 1 / 3


def test_moira_fails(policies):
    moira = policies[1]
    assert moira["verdict"] == "fail" and moira["kept"]["high"] < 0.98
    assert moira["answer_kl_above_stock"]["low"] > 0.01
