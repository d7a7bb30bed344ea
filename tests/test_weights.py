"""The weights' products, as llama.cpp's programs meet them."""

import json
import platform
import re
from dataclasses import replace

import gguf
import numpy as np
import pytest
import random_model as models
from conftest import BUILD, KVSKIM, LETTERS, LLAMA, PLUGIN, ROOT, body, refusal, run
from loopback import serve

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="Arm has other layouts")
PRODUCTS = 7  # in a layer


@pytest.fixture
def quantised(tmp_path):
    path = tmp_path / "q4_0.gguf"
    shape = replace(
        models.SHAPES["tiny-text"], weight_type=gguf.GGMLQuantizationType.Q4_0, sharpness=1
    )
    models.write(shape, path)
    return path


@pytest.fixture
def stats(tmp_path):
    return lambda: json.loads((tmp_path / "stats").read_text())


@pytest.fixture
def ours(tmp_path):
    return [KVSKIM, "exec", "--stats", tmp_path / "stats", "--"]


def distance(got, wanted):
    return np.linalg.norm(np.subtract(got, wanted)) / np.linalg.norm(wanted)


@pytest.mark.sanitize
@pytest.mark.parametrize("kernels", [{}, {"KVSKIM_KERNELS": "avx2"}])
def test_each_node_is_stocks(kernels):
    result = run(BUILD / "tests" / "test_products", PLUGIN, env=kernels)
    assert "[  PASSED  ] 5 test(s)" in result.stderr


@pytest.mark.parametrize("policy", ["dense", "auto", "pack", "snapkv,budget=32"])
def test_prompts_are_taken_under_every_policy_and_steps_are_not(quantised, ours, stats, policy):
    bench = [LLAMA / "llama-bench", "-m", quantised, "-r", "1", "--no-warmup"]
    log = run(*ours, *bench, "-p", "64", "-n", "4", env={"KVSKIM_POLICY": policy}).stderr
    assert stats()["weights_nodes"] == 2 * PRODUCTS - 3, "the last layer ends with one token"
    assert stats()["weights_seconds"] > 0 and "s in the weights' products" in log


def test_a_variable_turns_them_off(quantised, ours, stats):
    bench = [*ours, LLAMA / "llama-bench", "-m", quantised, "-r", "1", "-n", "0", "-p", "64"]
    for variable in ({"KVSKIM_WEIGHTS": "0"}, {"KVSKIM_KERNELS": "ref"}):
        assert "products" not in run(*bench, env=variable).stderr
        assert stats()["weights_nodes"] == 0 < stats()["attention_nodes"]
    assert "must be 0 or 1" in refusal(*bench, env={"KVSKIM_WEIGHTS": "off"})


def write_lora(path):
    random, writer = np.random.default_rng(0), gguf.GGUFWriter(path, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 4)
    for side, sizes in {"a": (4, 128), "b": (128, 4)}.items():
        writer.add_tensor(
            f"blk.0.ffn_up.weight.lora_{side}", random.standard_normal(sizes, "f4") / 4
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_embeddings_are_stocks_with_and_without_a_lora(quantised, ours, stats, tmp_path):
    write_lora(tmp_path / "lora.gguf")

    def embedding(prefix, *options):
        command = [LLAMA / "llama-server", "-m", quantised, "-t", "1", "-c", "512", "--embeddings"]
        with serve([*prefix, *command, "--pooling", "mean", *options]) as server:
            return server.request("/embedding", {"content": body(200, 0)["prompt"]})[0]["embedding"]

    lora = ["--lora", tmp_path / "lora.gguf"]
    plain, adapted = embedding([]), embedding([], *lora)
    assert distance(plain, adapted) > 0.2
    assert distance(embedding(ours), plain) < 0.01 and stats()["weights_nodes"] >= 2 * PRODUCTS
    assert distance(embedding(ours, *lora), adapted) < 0.01 and stats()["weights_nodes"]


def test_an_importance_matrix_is_stocks(quantised, ours, stats, tmp_path):
    (tmp_path / "text").write_text(LETTERS[:1500])

    def matrix(prefix):
        command = [LLAMA / "llama-imatrix", "-m", quantised, "-f", tmp_path / "text", "-t", "1"]
        run(*prefix, *command, "-c", "256", "-o", tmp_path / "matrix.gguf")
        tensors = gguf.GGUFReader(tmp_path / "matrix.gguf").tensors
        return {own.name: own.data.copy() for own in tensors if own.name.endswith("in_sum2")}

    wanted, got = matrix([]), matrix(ours)
    assert got.keys() == wanted.keys() and len(got) == 2 * PRODUCTS and stats()["weights_nodes"]
    assert all(distance(got[name], wanted[name]) < 0.01 for name in wanted)


def test_real_weights_stay_as_near_to_stock_as_exact_attention_alone(model, ours, tmp_path):
    command = [LLAMA / "llama-perplexity", "-m", model, "-c", "512", "--chunks", "2"]
    command += ["-f", ROOT / "examples" / "letters.txt", "--kl-divergence-base", tmp_path / "base"]
    run(*command)

    def kl(weights):
        result = run(*ours, *command, "--kl-divergence", env={"KVSKIM_WEIGHTS": weights})
        return float(re.search(r"Mean +KLD: +(\S+)", result.stdout + result.stderr)[1])

    assert 0 < kl("1") < 1.25 * kl("0"), "both are the noise of rounded activations"
    (tmp_path / "base").unlink()
