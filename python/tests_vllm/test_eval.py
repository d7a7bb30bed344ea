"""`kvskim eval -- vllm serve`. The tasks, the gate and the report are tested with llama-server."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from conftest import ROOT, save_tiny, started
from transformers import ByT5Tokenizer
from vllm import SamplingParams

KVSKIM = [sys.executable, "-c", "from kvskim._command import main; main()", "eval"]


@pytest.mark.each_release
def test_a_reply_is_forced_and_its_probabilities_are_the_models_own(tmp_path):
    model, prompt, forced = save_tiny(tmp_path, "llama"), [5, 6, 7, 8], [11, 3, 40]
    extra = {"kvskim_forced": forced, "kvskim_start": len(prompt)}
    wanted = SamplingParams(
        temperature=0, max_tokens=4, logprobs=1, ignore_eos=True, extra_args=extra
    )
    options = {"dtype": "float32", "max_model_len": 64, "kv_cache_memory_bytes": 2**22}
    options["logits_processors"] = ["kvskim._vllm.forcing:Forcing"]
    with started(tmp_path, skip_tokenizer_init=True, **options) as engine:
        (reply,) = engine.generate({"prompt_token_ids": prompt}, wanted)[0].outputs
    logs = model(torch.tensor([prompt + forced])).logits[0, 3:].log_softmax(1)
    assert list(reply.token_ids) == [*forced, logs[-1].argmax().item()]
    for token, told, own in zip(reply.token_ids, reply.logprobs, logs, strict=True):
        assert told[token].logprob == pytest.approx(own[token].item(), abs=1e-3)


def test_the_gate_fails_a_policy_that_reads_two_pages(tmp_path):
    save_tiny(tmp_path, "llama", vocab_size=600, max_position_embeddings=4200)
    ByT5Tokenizer(extra_ids=600 - 259).save_pretrained(tmp_path)
    server = [Path(sys.executable).with_name("vllm"), "serve", tmp_path, "--enforce-eager"]
    server += ["--dtype=float32", f"--kv-cache-memory-bytes={2**25}"]
    options = ["-l", "4096", "--contexts", "1", "--tasks", "prose,multi-value", "--sample", "9"]
    options += ["--text", ROOT / "examples" / "letters.txt", "--ladder", "-p", "quest,budget=1"]
    done = subprocess.run([*KVSKIM, *options, "--json", "--", *server], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    report = json.loads(done.stdout)
    (bad,) = report["policies"]
    assert (report["host"], report["cache_type"], bad["verdict"]) == ("vllm", "f32", "fail")
    assert report["stock"]["kl"]["mean"] < 1e-4 and bad["kl"]["low"] > 0.01
    assert bad["stats"]["sparse_steps"] == bad["stats"]["decode_steps"] > 1000
    assert bad["share_read"] < 0.1 and bad["sample"]["tokens"] == 9 and len(report["cases"]) == 3
    assert bad["prefill"]["ms_per_token"] > 0 and bad["ms_per_token"] is not None
    assert report["commands"][0]["command"].startswith("KVSKIM_POLICY=dense ")


def test_a_policy_that_vllm_cannot_take_is_refused_before_it_starts():
    done = subprocess.run([*KVSKIM, "-p", "pack", "--", "vllm", "serve"], capture_output=True)
    assert done.returncode == 1 and b"pack cannot shrink" in done.stderr
