"""A real server with two ranks, through the OpenAI client, against one rank in this process.

Ranks and batches change the order of a model's sums, and skim's cuts magnify the last bit. So this
model has one layer, whose queries, keys and values each come from a single product.
"""

import re
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from conftest import VOCABULARY, plugged_in, save_tiny, started
from prometheus_client.parser import text_string_to_metric_families
from replies import NEW_TOKENS, complete, errors, together
from vllm import SamplingParams
from vllm_server import logged_counters, serve_vllm

SPARSE = "skim,gamma=0.9"
WITHIN = 1e-4
# Of each KV head's logits. The first rank's heads are all flat, and so is the mean of all eight.
SPREADS = torch.tensor([0.1, 0.1, 0.1, 0.1, 0.1, 4, 4, 4])
SHARED_TOKENS, OWN_TOKENS = 1024, 40  # enough pages for a head to be sampled and found flat
OPTIONS = {
    "dtype": "float32",
    "max_model_len": 1152,
    "block_size": 64,
    "max_num_batched_tokens": 200,
    "kv_cache_memory_bytes": 2**24,
}


@pytest.fixture(scope="module")
def prompts():
    ids = torch.randint(3, VOCABULARY, (4, SHARED_TOKENS), generator=torch.manual_seed(1))
    return [ids[0].tolist() + own[:OWN_TOKENS].tolist() for own in ids[1:]]


@pytest.fixture(scope="module")
@torch.no_grad()
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    shape = {"num_hidden_layers": 1, "num_attention_heads": 16, "num_key_value_heads": 8}
    model = save_tiny(folder, "llama", **shape)
    attention = model.model.layers[0].self_attn
    for projection in (attention.q_proj, attention.k_proj, attention.v_proj):
        outputs, inputs = projection.weight.shape
        projection.weight[:] = torch.eye(inputs)[torch.randint(inputs, (outputs,))]
    attention.q_proj.weight.view(len(SPREADS), -1).mul_(SPREADS[:, None])
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def one_rank(folder, prompts):
    with plugged_in(SPARSE), started(folder, skip_tokenizer_init=True, **OPTIONS) as engine:
        solo = [together(engine, [own], salt=f"{i}")[0] for i, own in enumerate(prompts)]
        return SimpleNamespace(solo=solo, batched=together(engine, prompts))


@pytest.fixture(scope="module")
def two_ranks(folder, prompts):
    """The replies, each rank's counters, and the log."""
    arguments = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
    arguments += ["--enforce-eager", "--skip-tokenizer-init", "--tensor-parallel-size=2"]
    settings = {
        "KVSKIM_LOG_SECONDS": "0",
        "VLLM_LOG_STATS_INTERVAL": "0.2",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # or each rank would want a NUMA node
        "OMP_NUM_THREADS": "1",
    }
    with serve_vllm(SPARSE, str(folder), *arguments, **settings) as server:
        with ThreadPoolExecutor(len(prompts)) as pool:
            replies = list(pool.map(lambda prompt: complete(server, folder, prompt), prompts))
        counters = [logged_counters(server, rank) for rank in (0, 1)]
        with urllib.request.urlopen(f"http://127.0.0.1:{server.port}/metrics") as page:
            metrics = page.read().decode()
        log = server.log.read_text()
        return SimpleNamespace(replies=replies, counters=counters, metrics=metrics, log=log)


def test_a_batch_that_shares_a_prefix_equals_its_solo_runs(one_rank):
    assert errors(one_rank.batched, one_rank.solo).max() < WITHIN


def test_two_ranks_equal_one(two_ranks, one_rank):
    assert errors(two_ranks.replies, one_rank.solo).max() < WITHIN
    flat, mixed = two_ranks.counters
    assert flat["fallbacks"] == {"flat": 3 * (NEW_TOKENS - 1)}
    assert mixed["sparse_steps"] == 3 * (NEW_TOKENS - 1)


@pytest.mark.parametrize("rank", [0, 1])
def test_each_ranks_counters_are_prometheus_metrics(two_ranks, rank):
    got = {
        (sample.name, sample.labels.get("reason")): sample.value
        for family in text_string_to_metric_families(two_ranks.metrics)
        for sample in family.samples
        if sample.labels.get("rank") == str(rank)
    }
    own = two_ranks.counters[rank]
    for name in ("bytes_read", "bytes_dense", "decode_steps", "sparse_steps", "prompt_queries"):
        assert got[f"kvskim:{name}_total", None] == own[name]
    assert got["kvskim:bytes_resident", None] == own["bytes_resident"] > 0
    assert got.get(("kvskim:fallbacks_total", "flat")) == own["fallbacks"].get("flat")


@pytest.mark.parametrize(("rank", "fallbacks"), [(0, "; dense steps: 33 flat"), (1, "")])
def test_each_rank_logs_its_totals_when_its_last_request_ends(two_ranks, rank, fallbacks):
    own = two_ranks.counters[rank]
    pattern = rf"_TP{rank} .* kvskim: {SPARSE}: (\d+) prompt and (.*), \d+\.\d s in attention, (.*)"
    prompt, decode, rest = re.findall(pattern, two_ranks.log)[-1]
    assert SHARED_TOKENS + 3 * OWN_TOKENS <= int(prompt) <= 3 * (SHARED_TOKENS + OWN_TOKENS)
    assert decode == f"{3 * (NEW_TOKENS - 1)} decode tokens"
    assert rest == (
        f"decode read {100 * own['bytes_read'] / own['bytes_dense']:.0f}% of the cache, "
        f"{own['bytes_resident'] / 1e6:.1f} MB resident{fallbacks}"
    )


def test_a_busy_worker_logs_at_intervals_and_at_exit(plug_in, folder, prompts, monkeypatch, caplog):
    def logged():
        return re.findall(r"kvskim: dense: (\d+) prompt and 0 decode tokens, .* s in", caplog.text)

    monkeypatch.setenv("KVSKIM_LOG_SECONDS", "1e-9")
    plug_in("dense")
    with started(folder, skip_tokenizer_init=True, **OPTIONS) as engine:
        engine.llm_engine.add_request("0", {"prompt_token_ids": prompts[0]}, SamplingParams())
        for _ in range(3):
            engine.llm_engine.step()
        assert logged() == ["400", "600"]
    assert logged() == ["400", "600", "600"]
