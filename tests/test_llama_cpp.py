"""The plug-in against llama.cpp's own test programs, and through its cache operations."""

import json
import re

import pytest
from conftest import BUILD, FULL, KVSKIM, LLAMA, PLUGIN, refusal, run

OUR_TYPES = {"f32", "f16", "bf16", "q8_0", "q4_0", "f8_e4m3"}


def without_colour(text):
    return re.sub(r"\x1b\[[0-9;]*m", "", text)


def test_backend_ops_pass_on_our_own_kernels(tmp_path):
    path = tmp_path / "stats.json"
    subset = [] if FULL else ["-p", r"hsk=(40|64|65|72|192|576),.*,kv=(17|96|113|128|256),"]
    ops = [LLAMA / "test-backend-ops", "-b", "KVSKIM", "-o", "FLASH_ATTN_EXT", *subset]
    command = [KVSKIM, "exec", "-p", "dense", "--stats", path, "--", *ops]
    output = without_colour(run(*command, env={"GGML_BACKEND_PATH": str(PLUGIN)}).stdout)
    cases = re.findall(r"type_K=(\w+),type_V=(\w+),.*: OK", output)
    ours = sum(set(types) <= OUR_TYPES for types in cases)
    stats = json.loads(path.read_text())
    assert ours > 300 and f"{len(cases)}/{len(cases)} tests passed" in output
    assert (stats["attention_nodes"], stats["forwarded_nodes"]) == (ours, len(cases) - ours)
    assert stats["decode_steps"] > 0 and stats["prompt_queries"] > 0


def test_every_architecture_matches_stock_and_keeps_its_fused_operations(tmp_path):
    run(LLAMA / "test-llama-archs", "-s", "1", "-o", tmp_path)
    models, policy = list(tmp_path.iterdir()), {"KVSKIM_POLICY": "moira", "KVSKIM_CHECK_INDEX": "1"}
    result = run(BUILD / "tests" / "compare_with_stock", PLUGIN, *models, env=policy)
    for path in models:
        path.unlink()
    rows = [line.split() for line in result.stdout.splitlines()]
    assert not [row for row in rows if not float(row[1]) < 1e-4 or int(row[3])]
    assert sum(int(nodes) > 0 for _, _, nodes, _ in rows) > 120


@pytest.mark.parametrize(
    "shape", [pytest.param("tiny", marks=pytest.mark.sanitize), "tiny-sliding", "tiny-deepseek"]
)
def test_the_index_follows_every_cache_operation(random_model, shape):
    # GCC 12's LeakSanitizer guesses the bounds of a late library's thread-local block, and crashes
    # on a wrong guess. It still reaches the block through the loader's own table.
    options = {"ASAN_OPTIONS": "intercept_tls_get_addr=0"}
    result = run(BUILD / "tests" / "test_cache_events", PLUGIN, random_model(shape), env=options)
    passed = re.findall(r"\[  PASSED  \] (\d+) test", result.stderr)
    assert sum(map(int, passed)) == 19 - 2 * (shape == "tiny-deepseek")


def bench_under(policy, path, stats, **options):
    bench = [LLAMA / "llama-bench", "-m", path, "-d", "700", "-p", "0", "-n", "80", "-r", "1"]
    return run(KVSKIM, "exec", "-p", policy, "--stats", stats, "--", *bench, **options)


@pytest.mark.parametrize("shape", ["tiny-kimi", "tiny-deepseek"])
def test_vestige_serves_both_mla_architectures(random_model, shape, tmp_path):
    policy = f"vestige,block=256,keep=1/8,tau=0.01,archive={tmp_path}"
    result = bench_under(policy, random_model(shape), tmp_path / "stats.json")
    stats = json.loads((tmp_path / "stats.json").read_text())
    assert ("not known to hold" in result.stderr) == (shape == "tiny-deepseek")
    assert stats["sparse_steps"] > 2 * 60 and stats["rows_recalled"] > 0
    assert stats["evictions"] == 2 * 2, "two layers, after the prompt and as a block closes"
    assert stats["bytes_archived"] > 0 and stats["forwarded_nodes"] == 0


def test_vestige_calibrates_on_the_prompts_queries(random_model, tmp_path):
    def recalled(calibrate):
        policy = f"vestige,block=256,tau=0.01,min_tokens=512,calibrate={calibrate}"
        bench_under(policy, random_model("tiny-kimi"), tmp_path / "stats.json")
        return json.loads((tmp_path / "stats.json").read_text())["rows_recalled"]

    assert 0 < recalled("prompt") < recalled("steps") / 2


@pytest.mark.parametrize(
    ("policy", "shape", "options", "cause"),
    [
        ("KVzip", "tiny", [], "repeat its prompt"),
        ("expected", "tiny", ["-ctk", "q8_0", "-ctv", "q8_0"], "cannot tell how"),
        ("expected", "tiny-deepseek", [], "no MLA"),
    ],
)
def test_a_scorer_that_cannot_apply_says_why(random_model, policy, shape, options, cause):
    bench = [LLAMA / "llama-bench", "-m", random_model(shape), "-p", "8", "-n", "0", *options]
    assert cause in run(KVSKIM, "exec", "-p", policy, "--", *bench, status=1).stderr


def test_vestige_refuses_a_model_without_mla(random_model, tmp_path):
    result = bench_under("vestige", random_model("tiny"), tmp_path / "stats.json", status=1)
    assert "kvskim: vestige needs an MLA cache, and this model has none" in result.stderr


@pytest.mark.parametrize("shape", ["tiny", "tiny-kimi", "tiny-deepseek"])
def test_pack_serves_plain_hybrid_and_mla_models(random_model, shape, tmp_path):
    held = {}
    for policy in ("dense", "pack"):
        log = bench_under(policy, random_model(shape), tmp_path / "stats.json").stderr
        held[policy] = json.loads((tmp_path / "stats.json").read_text())
    assert f"where stock holds {held['dense']['bytes_resident'] / 1e6:.1f} MB" in log
    assert held["pack"]["sparse_steps"] > 2 * 60 and held["pack"]["forwarded_nodes"] == 0
    assert held["pack"]["bytes_resident"] < 0.65 * held["dense"]["bytes_resident"]


@pytest.mark.parametrize("cache_type", ["f32", "f8_e4m3", "q8_0"])
def test_pack_refuses_other_cache_types_at_the_start(random_model, cache_type):
    server = [LLAMA / "llama-server", "-m", random_model("tiny-text"), "-ctk", cache_type]
    message = refusal(KVSKIM, "exec", "-p", "pack", "--", *server, "--port", "0", timeout=60)
    assert f"pack takes an f16 or bf16 cache, and this one is {cache_type}" in message
