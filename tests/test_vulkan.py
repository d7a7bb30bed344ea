"""A real GPU backend: conda-forge's Vulkan build on lavapipe. It says nothing of speed."""

import json
import re

import pytest
from cache_folder import PROMPT as LONG_PROMPT
from conftest import KVSKIM, complete, run
from loopback import serve

GPU, CPU, OURS = "Vulka", "CPU", "KVSKI"  # as the scheduler prints them
PROMPT, STEPS, LAYERS = 96, 8, 2


@pytest.fixture
def vulkan(conda, tmp_path, monkeypatch):
    """The build's BLAS backend would take the products that a GPU's build sends to the GPU."""
    no_blas = tmp_path / "no_blas.so"
    source = "void *ggml_backend_blas_reg(void) { return 0; }"
    run("cc", "-xc", "-", "-shared", "-o", no_blas, input=source)
    (driver,) = conda.parent.glob("share/vulkan/icd.d/lvp_icd*.json")
    monkeypatch.setenv("LD_PRELOAD", str(no_blas))
    monkeypatch.setenv("VK_DRIVER_FILES", str(driver))
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("GGML_SCHED_DEBUG", "2")
    return conda / "llama-server"


def reply(command):
    """The tokens, and the backend of each layer's attention in the prompt and in the steps."""
    with serve(command) as server:
        start = server.log.stat().st_size
        tokens = complete(server, PROMPT, 1 + STEPS)
        server.process.terminate()  # for the rest of its log
        server.process.wait(60)
        log = server.log.read_bytes()[start:].decode(errors="replace")
    places = re.findall(r"\(FLASH_ATTN\):.*?\[ *(\w+)", log)
    return tokens, places[:LAYERS], places[-LAYERS:]


@pytest.mark.parametrize(
    ("options", "prefill", "stocks_decode", "decode"),
    [
        ("-ngl 0", [GPU, GPU], [CPU, CPU], [CPU, CPU]),
        ("-ngl 0 --no-op-offload", [CPU, CPU], [CPU, CPU], [CPU, CPU]),
        ("-ngl 2", [GPU, GPU], [CPU, GPU], [CPU, GPU]),
        ("-ngl 2 --no-op-offload", [CPU, GPU], [CPU, GPU], [CPU, GPU]),
        ("-ngl 99 -nkvo", [GPU, GPU], [GPU, GPU], [OURS, OURS]),
        ("-ngl 99 -nkvo --cpu-moe", [GPU, GPU], [GPU, GPU], [OURS, OURS]),
        ("-ngl 2 --cpu-moe", [GPU, GPU], [CPU, GPU], [CPU, GPU]),
    ],
)
def test_prompts_go_where_stock_sends_them_and_steps_are_attended_in_ram(
    vulkan, random_model, tmp_path, options, prefill, stocks_decode, decode
):
    model = random_model("tiny-experts" if "moe" in options else "tiny-text")
    stock = [vulkan, "-m", model, "-t", "1", "-c", "512", "-np", "1", "-v", *options.split()]
    tokens, *places = reply(stock)
    assert places == [prefill, stocks_decode]
    ours = reply([KVSKIM, "exec", "--stats", tmp_path / "stats", "--", *stock])
    assert ours == (tokens, prefill, decode)
    stats = json.loads((tmp_path / "stats").read_text())  # what goes to the CPU is ours too
    assert stats["decode_steps"] == STEPS * (LAYERS - decode.count(GPU))
    assert stats["prompt_queries"] // PROMPT == prefill.count(CPU)


@pytest.mark.parametrize("policy", ["skim", "pack"])
def test_a_lossy_policy_applies_with_no_layer_on_the_gpu(vulkan, random_model, policy, tmp_path):
    command = [KVSKIM, "exec", "-p", policy, "--stats", tmp_path / "stats", "--", vulkan]
    with serve(
        [*command, "-m", random_model("tiny-text"), "-t", "1", "-ngl", "0", "-c", "1024"]
    ) as server:
        complete(server, 700, 1 + STEPS)
    assert json.loads((tmp_path / "stats").read_text())["sparse_steps"] == STEPS * LAYERS


@pytest.mark.parametrize(
    ("model", "options"), [("plain", "-ngl 99"), ("plain", "-ngl 2"), ("hybrid", "-ngl 99")]
)
def test_the_cache_folder_serves_a_cache_on_the_gpu(vulkan, folder, monkeypatch, model, options):
    monkeypatch.delenv("GGML_SCHED_DEBUG")
    folder.program, prompt = vulkan, LONG_PROMPT[:515]
    # In the same batches, since the GPU has other kernels for other sizes.
    cold, warm = (folder.ask(model, prompt, options=f"-np 1 -b 128 {options}") for _ in range(2))
    assert warm == cold and folder.stats["reused_tokens"] == 512
    assert ("the KV cache is on the GPU" in folder.log) == (options == "-ngl 99")
