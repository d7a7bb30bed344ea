"""Real weights in vLLM's engine."""

import pytest
from conftest import MODEL, ROOT, counters_of, plugged_in, started
from replies import NEW_TOKENS, errors, together

LETTERS = (ROOT / "examples" / "letters.txt").read_text()
SHARED = "The gate's code is 48213. The dog is called Pemberton.\n\n" + LETTERS[:2000]
QUESTIONS = [
    f"{SHARED}\n\nQuestion: {question}\nAnswer:"
    for question in ("What is the gate's code?", "What is the dog called?", "Who is written to?")
]
CACHE_BYTES, LAYERS = 96 * 2**20, 28
SPARSE = "skim,gamma=0.9"


def one_rank():
    return started(
        MODEL,
        dtype="float32",
        max_model_len=768,
        block_size=64,
        max_num_batched_tokens=200,
        kv_cache_memory_bytes=CACHE_BYTES,
        disable_log_stats=False,
    )


def metric(engine, name):
    return next(own.value for own in engine.get_metrics() if own.name == f"vllm:{name}")


def cache_blocks(engine):
    return engine.llm_engine.vllm_config.cache_config.num_gpu_blocks


@pytest.fixture(scope="module")
def stock():
    with plugged_in(""), one_rank() as engine:
        (classes,) = engine.collective_rpc(
            lambda worker: {type(own) for own in (worker.worker, *backends_of(worker))}
        )
        return together(engine, QUESTIONS), cache_blocks(engine), classes


def backends_of(worker):
    layers = worker.vllm_config.compilation_config.static_forward_context.values()
    return [layer.impl for layer in layers]


@pytest.fixture(scope="module")
def sparse():
    with plugged_in(SPARSE), one_rank() as engine:
        yield engine


@pytest.fixture(scope="module")
def solo(sparse):
    return [together(sparse, [prompt], salt=prompt[-30:])[0] for prompt in QUESTIONS]


@pytest.fixture(scope="module")
def assert_as_solo(stock, solo):
    """Another batch rounds otherwise. That tips a row across a cut, which moves the next layer's
    queries enough to tip more. Another choice of rows would move a reply as much as the policy
    does. test_serving.py takes the rounding away, and bounds each token."""
    policys_effect = errors(solo, stock[0]).mean()

    def check(replies):
        assert errors(replies, solo).mean() < policys_effect / 2

    return check


def test_without_a_policy_the_plug_in_is_inert(stock):
    assert {own.__name__ for own in stock[2]} == {"CPUWorker", "CPUAttentionBackendImpl"}


def test_dense_gives_the_tokens_of_stock(stock):
    with plugged_in("dense"), one_rank() as engine:
        assert errors(together(engine, QUESTIONS), stock[0]).max() < 1e-3
        counters = counters_of(engine)
    assert counters["decode_steps"] == 3 * (NEW_TOKENS - 1) * LAYERS
    assert counters["sparse_steps"] == 0
    assert counters["bytes_read"] == counters["bytes_dense"]


def test_sparse_steps_answer_and_are_counted(sparse, solo):
    assert "48213" in solo[0].text
    assert "Pemberton" in solo[1].text
    counters = counters_of(sparse)
    assert counters["sparse_steps"] > counters["decode_steps"] / 2
    assert counters["bytes_read"] < counters["bytes_dense"]


def test_requests_that_share_a_prefix_equal_their_solo_runs(sparse, assert_as_solo):
    hits = metric(sparse, "prefix_cache_hits")
    assert_as_solo(together(sparse, QUESTIONS))
    assert metric(sparse, "prefix_cache_hits") > hits


def test_the_index_stays_right_through_preemption_and_reuse(sparse, assert_as_solo):
    """A summary that differed from its rows would end the engine."""
    prompts = [LETTERS[start : start + 1500] for start in range(2000, 6000, 1000)]
    replies = together(sparse, prompts, tokens=70)
    assert all(len(reply.tokens) == 70 for reply in replies)
    assert metric(sparse, "num_preemptions") > 0
    assert_as_solo(together(sparse, QUESTIONS, salt="afterwards"))


def test_the_index_comes_out_of_the_caches_budget(stock, sparse, solo):
    assert 0.85 * stock[1] < cache_blocks(sparse) < stock[1]
    assert 0.95 * CACHE_BYTES < counters_of(sparse)["bytes_resident"] <= CACHE_BYTES
