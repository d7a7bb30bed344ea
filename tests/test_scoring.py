"""The arithmetic of `kvskim eval`: judging replies, the gate, divergences and intervals."""

import math
from argparse import Namespace
from types import SimpleNamespace

import numpy as np
import pytest
from kvskim._eval import gate, ladder
from kvskim._eval.hosts.llama import LlamaHost
from kvskim._eval.judge import has_all, has_any, is_copy, is_same_json, judge
from kvskim._eval.measure import is_near_tie, share_repeated
from kvskim._eval.prediction import PROSE_TOP, Prediction, divergence
from kvskim._eval.report import advice, intervals
from kvskim._eval.runner import Runner

CODE, CALL = "f:\n  a = 1", '{"a": 1, "b": 2}'


@pytest.mark.parametrize(
    ("rule", "answers", "lead", "reply", "so_far", "at_the_end"),
    [
        (has_all, ["123"], "", " **123**", True, True),
        (has_all, ["123"], "", " 123", None, True),
        (has_all, ["123"], "", " 1234 or 0123.", None, False),
        (has_all, ["123"], "It is 123 or", " 5.", None, False),
        (has_all, ["oak", "elm"], "", "Elm, then OAK.", True, True),
        (has_all, ["oak", "elm"], "", "Elm, then ash.", None, False),
        (has_any, ["oak", "elm"], "", "Elm, then ash.", True, True),
        (is_copy, [CODE], "f:\n", "  a = 1\n", True, True),
        (is_copy, [CODE], "f:\n", "  a", None, False),
        (is_copy, [CODE], "f:\n", " a", False, False),
        (is_same_json, [CALL], '{"', 'b":2,"a":1} Done', True, True),
        (is_same_json, [CALL], '{"', 'b":2,', None, False),
        (is_same_json, [CALL], '{"', 'B":2,"a":1}', False, False),
    ],
)
def test_each_rule_decides_as_soon_as_it_can(rule, answers, lead, reply, so_far, at_the_end):
    assert [judge(rule, answers, lead, reply, ended) for ended in (False, True)] == [
        so_far,
        at_the_end,
    ]


def test_part_of_a_number_or_of_a_word_is_not_the_answer():
    wrong = [("250", reply) for reply in ("1,250 ", "250,000 ", "250.5 ", " -250 ", " \u2212250 ")]
    wrong += [("5 mg", "2.5 mg "), ("5 mg", " .5 mg "), ("2", "1/2 "), ("5", "3\u20135 ")]
    wrong += [("1", "1\u202f250 "), ("30", "12:30 "), ("G", "Günther "), ("nther", "Günther ")]
    wrong += [("Gu", "Gu\u0308nther "), ("кот", "котел "), ("a.c", "abc ")]
    right = [("250", reply) for reply in ("250. It", "1,250 or 250, ", "No.250 ")]
    right += [
        ("19", "COVID-19 "),
        ("Zoe\u0308", "Zoë."),
        ("1,250", "$1,250 "),
        ("Ada", "“Ada\u2019s”"),
        ("北京", "是北京市"),
    ]
    for pairs, outcomes in (
        (wrong, [None, False]),
        ([("G", "G\ufffd"), ("250", "250.")], [None, True]),
        (right, [True, True]),
    ):
        for answer, reply in pairs:
            judged = [judge(has_any, [answer], "", reply, ended) for ended in (False, True)]
            assert judged == outcomes, (answer, reply)


@pytest.mark.parametrize(
    ("counts", "more", "expected"),
    [
        ((200, 4, 60, 3, 5, 0.01, 0.01), {}, "pass"),
        ((200, 5, 60, 3, 5), {}, "fail"),
        ((200, 4, 60, 4, 5), {}, "fail"),
        ((200, 0, 60, 0, 5, 0.0101), {}, "fail"),
        ((200, 0, 60, 0, 5, 0, 0.0101), {}, "fail"),
        ((1000, 20, 400, 20, 9), {}, "pass"),
        ((1000, 21, 400, 0, 9), {}, "fail"),
        ((1000, 0, 400, 0, 9, 0, 0.0101), {}, "fail"),
        ((199, 0, 60, 0, 5), {}, "too-few-cases"),
        ((200, 0, 59, 0, 5), {}, "too-few-cases"),
        ((200, 0, 60, 0, 4), {}, "too-few-cases"),
        ((200, 0, 60, 0, 5, math.nan), {}, "too-few-cases"),
        ((10, 4, 0, 0, 1, math.nan, 0.19), {}, "too-few-cases"),
        ((10, 5, 0, 0, 1, math.nan), {}, "fail"),
        ((10, 0, 0, 0, 1, math.nan, 0.21), {}, "fail"),
        ((0, 0, 0, 0, 0, 0.5, math.nan), {}, "fail"),
        ((200, 0, 60, 0, 5), {"idle": True}, "not-exercised"),
        ((200, 4, 0, 0, 1, math.nan, 0.01), {"own_only": True}, "pass"),
        ((200, 5, 0, 0, 1, math.nan), {"own_only": True}, "fail"),
        ((200, 0, 0, 0, 1, math.nan, 0.0101), {"own_only": True}, "fail"),
        ((199, 0, 0, 0, 1, math.nan), {"own_only": True}, "too-few-cases"),
        ((200, 0, 60, 0, 5), {"exact_steps": True}, "not-exercised"),
        ((200, 0, 60, 0, 5), {"exact_prompts": True}, "not-exercised"),
        ((200, 5, 60, 0, 5), {"exact_prompts": True}, "fail"),
        ((100, 0, 60, 0, 5), {"near_ties": 100}, "too-few-cases"),
        ((100, 0, 60, 0, 5, 0, 0.0101), {"near_ties": 100}, "fail"),
        ((100, 0, 60, 0, 5, 0, 0.0101), {}, "too-few-cases"),
    ],
)
def test_the_gate_holds_each_limit_exactly(counts, more, expected):
    verdict, reasons = gate.verdict(gate.Evidence(*counts, **more))
    assert (verdict, bool(reasons)) == (expected, expected in ("fail", "too-few-cases"))


def test_a_near_tie_has_a_runner_up_less_than_a_nat_behind():
    margins = [Prediction({7: -1, 3: log, 5: -9}, False).margin for log in (-2, -1.999)]
    assert [is_near_tie({"margin": margin}) for margin in margins] == [False, True]


@pytest.mark.parametrize(
    ("runner", "cache_type", "answer_kl", "words"),
    [
        ("auto", "q8_0", 0.001, "--beside q8_0"),
        ("pack", "f16", 0.001, "--beside f16"),
        ("auto", "f16", 0.02, "reads or keeps more"),
        ("skim", "f16", 0.001, "reads or keeps more"),
        ("auto", None, 0.001, "reads or keeps more"),
        ("f16", "f16", 0.001, "F16 weights"),
        ("q4_0", "f16", 0.001, "to compare with"),
    ],
)
def test_a_failure_that_may_be_noise_points_to_the_control(runner, cache_type, answer_kl, words):
    host = SimpleNamespace(cache_type=cache_type or "f32", takes_beside=bool(cache_type))
    found = gate.Evidence(cases=200, lost=5, kl=0.005, answer_kl=answer_kl)
    made = Runner.of(runner) if runner.isalpha() else Runner.cache(runner)
    assert words in advice.explain_failure(host, made, found)


def test_shares_have_exact_intervals():
    """With no loss the lower end is 0.025^(1/n). The others are the beta distribution's."""
    for found, ends in (
        (intervals.binomial(10, 10), (0.6915, 1)),
        (intervals.binomial(0, 10), (0, 0.3085)),
        (intervals.binomial(196, 200), (0.9496, 0.9945)),
        (intervals.share([1, 1, 1, 1], 2), (0.3976, 1)),
    ):
        assert (found["low"], found["high"]) == pytest.approx(ends, abs=1e-4)


def test_intervals_match_the_binomial_and_widen_for_runs():
    values = [float(i // 32 % 4 != 0) for i in range(1024)]
    single, blocks = (intervals.bootstrap(values, block) for block in (1, 32))
    binomial = 2 * 1.96 * math.sqrt(0.75 * 0.25 / 1024)
    assert single["high"] - single["low"] == pytest.approx(binomial, rel=0.1)
    assert blocks["high"] - blocks["low"] > 3 * binomial and blocks["mean"] == 0.75


def listed(logits, count):
    logs = logits - np.logaddexp.reduce(logits)
    return logs, {int(token): float(logs[token]) for token in np.argsort(-logs)[:count]}


def test_pooling_the_unlikely_tokens_barely_changes_the_divergence():
    zipf = -2 * np.log(np.arange(1, 50001))
    whole, top = listed(zipf, PROSE_TOP)
    other, other_top = listed(zipf + np.random.default_rng(0).uniform(-0.3, 0.3, 50000), PROSE_TOP)
    exact = np.exp(whole) @ (whole - other)
    assert exact > 0.005 and 0.99 * exact < divergence(top, other_top) <= exact
    assert divergence(top, top) == 0


def test_a_token_that_fell_off_the_list_counts_as_no_likelier_than_its_last():
    logits = np.random.default_rng(1).normal(size=5000)
    whole, top = listed(np.where(np.arange(5000) == 9, 20, logits), 64)
    other, other_top = listed(np.where(np.arange(5000) == 9, -20, logits), 64)
    assert -min(other_top.values()) - 0.01 < divergence(top, other_top) < whole[9] - other[9]


def test_a_ladder_advises_only_what_passed_and_gains():
    server = ["sh", "-m", "it's $a.gguf"]
    options = Namespace(server=server, cache_type="q8_0", threads=None, dir=None)
    advised = [
        ladder.advise(LlamaHost(options), "", Runner.of(name), {"verdict": verdict, "speed": speed})
        for name, verdict, speed in (
            ("auto", "fail", 2),
            ("auto", "pass", 0.9),
            ("knorm", "pass", 0.9),
            ("auto", "pass", None),
        )
    ]
    assert [own["policy"].split(",")[0] for own in advised] == ["dense", "dense", "knorm", "auto"]
    quoted = "'it'\"'\"'s $a.gguf'"
    assert advised[3]["command"] == f"kvskim exec -p auto -- sh -m {quoted} -ctk q8_0 -ctv q8_0"
    assert not advice.gains_nothing(SimpleNamespace(packs=True), Runner.of("auto"), 0.9)


def test_a_reply_that_loops_repeats_its_phrases():
    ids = [i if i < 50 else 40 + i % 10 for i in range(107)]
    assert [share_repeated(ids[:count]) for count in (107, 57, 3)] == [0.5, 0, 0]
