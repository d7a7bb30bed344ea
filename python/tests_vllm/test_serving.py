"""Real servers with real weights, through the OpenAI client."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from conftest import MODEL, ROOT
from openai import OpenAI
from vllm_server import cache_tokens, logged_counters, serve_vllm

LETTERS = (ROOT / "examples" / "letters.txt").read_text()
SHARED = "The gate's code is 48213. The dog is called Pemberton.\n\n" + LETTERS[:2000]
QUESTIONS = [
    f"{SHARED}\n\nQuestion: {question}\nAnswer:"
    for question in ("What is the gate's code?", "What is the dog called?", "Who is written to?")
]
CACHE_BYTES = 96 * 2**20
ARGUMENTS = [
    *(MODEL, "--dtype=float32", "--enforce-eager", "--max-model-len=768", "--block-size=64"),
    "--max-num-batched-tokens=200",
]
SPARSE = "skim,gamma=0.99,drafts=0"


@contextmanager
def started(policy, ranks=1):
    memory = f"--kv-cache-memory-bytes={CACHE_BYTES // ranks}"
    settings = {
        "KVSKIM_CHECK_INDEX": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # or each rank would want a NUMA node
        "OMP_NUM_THREADS": str(2 // ranks),
    }
    arguments = (*ARGUMENTS, memory, f"--tensor-parallel-size={ranks}")
    with serve_vllm(policy, *arguments, **settings) as server:
        yield server


def complete(server, prompt, tokens=12, salt="shared"):
    """Only requests with the same salt share cached blocks."""
    with OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key="none") as client:
        reply = client.completions.create(
            model=MODEL,
            prompt=prompt,
            max_tokens=tokens,
            temperature=0,
            logprobs=0,
            extra_body={"ignore_eos": True, "cache_salt": salt},
        )
    return reply.choices[0].logprobs


def together(server, prompts, **options):
    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(lambda prompt: complete(server, prompt, **options), prompts))


def errors(replies, expected):
    """In each token's log-probability. The tokens must be the same."""
    assert [reply.tokens for reply in replies] == [reply.tokens for reply in expected]
    got, wanted = ([reply.token_logprobs for reply in own] for own in (replies, expected))
    return np.abs(np.subtract(got, wanted))


def metric(server, name):
    with server.open("/metrics", None) as response:
        return float(re.findall(rf"^vllm:{name}{{.*}} (.*)", response.read().decode(), re.M)[0])


@pytest.fixture(scope="module")
def stock():
    with started("") as server:
        return together(server, QUESTIONS), cache_tokens(server), server.log.read_text()


@pytest.fixture(scope="module")
def sparse():
    with started(SPARSE) as server:
        yield server


@pytest.fixture(scope="module")
def solo(sparse):
    return [complete(sparse, prompt, salt=prompt[-30:]) for prompt in QUESTIONS]


@pytest.fixture(scope="module")
def assert_as_solo(stock, solo):
    """Another batch rounds otherwise, which tips a few codes and rows. On average that moves a
    reply by under a tenth of what the policy does. Another choice of rows would move it as much."""
    policys_effect = errors(solo, stock[0]).mean()

    def check(replies):
        assert errors(replies, solo).mean() < policys_effect / 2

    return check


def test_without_a_policy_the_plug_in_is_inert(stock):
    assert "kvskim: " not in stock[2]


def test_dense_gives_the_tokens_of_stock(stock):
    with started("dense") as server:
        assert errors(together(server, QUESTIONS), stock[0]).max() < 1e-3
        counters = logged_counters(server)
    assert counters["decode_steps"] >= 3 * 11 * 28
    assert counters["sparse_steps"] == 0
    assert counters["bytes_read"] == counters["bytes_dense"]


def test_sparse_steps_answer_and_are_counted(sparse, solo):
    assert "48213" in "".join(solo[0].tokens)
    assert "Pemberton" in "".join(solo[1].tokens)
    counters = logged_counters(sparse)
    assert counters["sparse_steps"] > counters["decode_steps"] / 2
    assert counters["bytes_read"] < counters["bytes_dense"]


def test_requests_that_share_a_prefix_equal_their_solo_runs(sparse, assert_as_solo):
    hits = metric(sparse, "prefix_cache_hits_total")
    assert_as_solo(together(sparse, QUESTIONS))
    assert metric(sparse, "prefix_cache_hits_total") > hits


def test_the_index_comes_out_of_the_caches_budget(stock, sparse, solo):
    assert 0.85 * stock[1] < cache_tokens(sparse) < stock[1]
    assert 0.95 * CACHE_BYTES < logged_counters(sparse)["bytes_resident"] <= CACHE_BYTES


def test_the_index_stays_right_through_preemption_and_reuse(sparse, assert_as_solo):
    """A summary that differed from its rows would end the server."""
    prompts = [LETTERS[start : start + 1500] for start in range(2000, 6000, 1000)]
    replies = together(sparse, prompts, tokens=70)
    assert all(len(reply.tokens) == 70 for reply in replies)
    assert metric(sparse, "num_preemptions_total") > 0
    assert_as_solo(together(sparse, QUESTIONS, salt="afterwards"))


def test_two_ranks_equal_one(assert_as_solo):
    with started(SPARSE, ranks=2) as server:
        assert_as_solo(together(server, QUESTIONS))
        assert all(logged_counters(server, rank)["sparse_steps"] for rank in (0, 1))
