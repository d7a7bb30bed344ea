"""`kvskim exec --cache-dir`: what it reuses, and that the answers are those of a cold run."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import gguf
import numpy as np
import pytest
import random_model as models
from cache_folder import PROMPT, assert_same, difference, text
from conftest import TOKEN_BYTES
from random_use import Case, started

SNAPSHOTS = ["sliding", "shared-layers", "hybrid"]


@pytest.mark.parametrize("model", ["plain", "yarn", "mla", *SNAPSHOTS])
@pytest.mark.parametrize("options", ["-np 1", "-np 3 -no-kvu -b 384", "-np 3 -kvu --no-warmup"])
def test_a_new_ending_after_a_restart_gets_stocks_answer(folder, model, options):
    later = PROMPT + text(150, "later")
    folder.ask(model, PROMPT + text(100, "earlier"), options=options)
    assert not folder.stats["reused_tokens"]
    answer = folder.ask(model, later, options=options)
    assert_same(answer, folder.ask(model, later, options=options, stock=True))
    # The server's checkpoint is one batch of 384 before a prompt's end.
    least = len(PROMPT) - (300 if model in SNAPSHOTS else 64)
    assert least < folder.stats["reused_tokens"] <= len(PROMPT) + 1
    assert folder.stats["prompt_tokens"] < len(later) - least + 20
    assert f"{folder.stats['reused_tokens']} prompt tokens reused" in folder.log
    assert "is not used" not in folder.log


@pytest.mark.parametrize("model", ["plain", "hybrid", "sliding"])
def test_replies_are_stored_and_a_turn_writes_only_what_is_new(folder, model):
    reply, turn = text(300, "reply"), text(500, "turn")
    folder.ask(model, PROMPT, reply)
    answer = folder.ask(model, PROMPT + reply + turn)
    assert folder.stats["reused_tokens"] > len(PROMPT) + len(reply) - 64
    if model == "plain":
        assert 0.9 < folder.stats["bytes_stored"] / (len(turn) * TOKEN_BYTES) < 1.15
    assert_same(answer, folder.ask(model, PROMPT + reply + turn, stock=True))


@pytest.mark.parametrize("policy", ["auto", "pack", "skim", "snapkv,budget=256"])
def test_a_lossy_policy_goes_on_as_it_would_have(folder, policy):
    prompt, options = text(4095 + 128, "long"), "-np 1 -b 128 -ub 128"
    cold = folder.ask("plain", prompt, policy=policy, options=options)
    held, written = folder.stats["bytes_resident"], folder.stats["bytes_stored"]
    warm, packs = (
        folder.ask("plain", prompt, policy=policy, options=options),
        policy in ("auto", "pack"),
    )
    # The batches are the same. In the cold run, the last one saw 128 more rows unpacked.
    assert difference(warm, cold) <= (0.05 if packs else 0)
    assert folder.stats["reused_tokens"] >= 4096 and folder.stats["sparse_steps"]
    assert folder.stats["bytes_resident"] == pytest.approx(held, rel=0.02)
    assert written < (0.4 if packs else 1.01) * len(prompt) * TOKEN_BYTES


def test_conversations_in_several_slots_share_their_system_prompt(folder):
    prompts = [PROMPT + text(200 + 70 * i, i) for i in range(4)]
    folder.ask("plain", PROMPT)
    before = len(folder.blocks())
    with folder.serve("plain", options="-np 4") as server, ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(server.ask, prompts))
    assert folder.stats["reused_tokens"] == 4 * (len(PROMPT) // 64 * 64)
    assert len(folder.blocks()) - before <= sum(len(p) - len(PROMPT) + 64 for p in prompts) // 64
    with folder.serve("plain", stock=True) as server:
        for answer, prompt in zip(answers, prompts, strict=True):
            assert_same(answer, server.ask(prompt))


def test_a_conversation_from_the_prompt_cache_goes_on_being_stored(folder):
    longer = PROMPT + text(900, "more")
    with folder.serve("plain") as server:
        for prompt in (PROMPT, text(800, "other"), longer):
            server.ask(prompt)
    assert not folder.stats["reused_tokens"]
    folder.ask("plain", longer)
    assert folder.stats["reused_tokens"] > len(longer) - 64


def test_a_load_that_has_no_room_makes_the_server_free_its_idle_slots(folder):
    options = "-np 2 -kvu -c 2048 --cache-ram 0"
    expected = folder.ask("plain", PROMPT, options=options)
    with folder.serve("plain", options=options) as server:
        server.ask(text(1500, "other"), id_slot=0)
        assert_same(server.ask(PROMPT, id_slot=1), expected)
    assert folder.stats["reused_tokens"] > len(PROMPT) - 64


def test_a_cancelled_prompt_that_has_no_room_is_not_saved_as_empty(random_model):
    steps = [("read", 0, 1000), ("restart",), ("read", 0, 1000)]
    case = Case("Library", "plain", steps, ("dense",), context=1024, disk=True)
    with started(case, random_model) as both:
        ours, path = both.programs[1], both.folder / "state"
        both.programs = [ours]  # stock has had room for those rows, and so has none for these
        words = [f"1 {position} 7 0" for position in range(2500)]
        both.call("decode", *words)
        assert not both.call("get_data", 0, path) and not both.call("save_file", 0, path)
        both.call("seq_rm", 1, -1, -1)
        assert both.call("get_data", 0, path) > 1000 * TOKEN_BYTES and both.ends[0] == 1000


def test_drafts_do_not_multiply_snapshots_and_a_plain_draft_follows_a_checkpoint(
    folder, random_model
):
    options = (
        f"-np 1 --spec-type draft-simple --spec-draft-p-min 0 -td 1 -md {random_model('plain')}"
    )
    with folder.serve("sliding", options=options) as server:
        server.ask(PROMPT[:500], text(650, "reply"))
        server.ask(PROMPT[:400] + text(300, "edit"))
    snapshots = [path for path in folder.blocks() if int(path.stem.split("-")[1]) % 64]
    assert 3 <= len(snapshots) <= 8 and "is not used" not in folder.log


def test_a_draft_model_has_a_chain_of_its_own(folder, random_model):
    options = f"-np 1 --spec-type draft-simple -td 1 -md {random_model('mla')}"
    expected = folder.ask("plain", PROMPT, options=options)
    assert_same(folder.ask("plain", PROMPT, options=options), expected)
    assert folder.stats["reused_tokens"] == 2 * (len(PROMPT) // 64 * 64)


def test_a_routers_models_outlive_a_swap(folder, random_model, tmp_path):
    (tmp_path / "models").mkdir()
    for name in ("plain", "mla"):
        shutil.copy(random_model(name), tmp_path / "models")
    with folder.serve(None, options=f"--models-dir {tmp_path}/models --models-max 1") as server:
        plain, mla, again = (server.ask(PROMPT, model=name) for name in ("plain", "mla", "plain"))
    assert_same(again, plain)
    assert mla != plain and folder.stats["reused_tokens"] == len(PROMPT) // 64 * 64


@pytest.mark.parametrize("model", ["plain", "sliding", "hybrid"])
def test_conda_forges_build(folder, conda, model):
    folder.program = conda / "llama-server"
    cold = folder.ask(model, PROMPT)
    assert_same(folder.ask(model, PROMPT), cold)
    assert folder.stats["reused_tokens"] > len(PROMPT) - 64


# ---- The key ----


def write_gguf(path, architecture, kind, tensors):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type(kind)
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 4)
    draw = np.random.default_rng(len(path.name))
    for name, shape in tensors.items():
        writer.add_tensor(name, draw.normal(0, 0.1, shape).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture
def lora(tmp_path):
    tensors = {"blk.0.attn_v.weight.lora_a": (4, 128), "blk.0.attn_v.weight.lora_b": (128, 4)}
    return lambda name="lora.gguf": write_gguf(tmp_path / name, "llama", "adapter", tensors)


def test_each_part_of_the_key_causes_a_miss(folder, lora, tmp_path, monkeypatch):
    model = tmp_path / "model.gguf"
    models.write(replace(models.PLAIN, long_rope_from=4096), model, split=True)
    first, second = sorted(tmp_path.glob("model*.gguf"))
    vector = write_gguf(tmp_path / "vector.gguf", "controlvector", "model", {"direction.1": 128})

    def hits(options="", **more):
        folder.ask(first, PROMPT[:300], options=f"-np 1 -c 4096 {options}", **more)
        return folder.stats["reused_tokens"] > 0

    assert not hits() and hits() and hits("-c 2048 -t 2 -ub 64 -np 2 -no-kvu")
    for options in (
        "-c 8192",
        "--rope-freq-base 10001",
        "--rope-freq-scale 0.5",
        "--rope-scaling yarn",
        "--yarn-attn-factor 1.1",
        "--yarn-orig-ctx 1024",
        "-ctk q8_0",
        "-ctv q8_0",
        "-ctk bf16 -ctv bf16",
        "--override-kv llama.rope.freq_base=float:5000",
        "--override-kv llama.rope.freq_base=float:6000",
        f"--lora {lora()}",
        f"--lora {lora('other-lora.gguf')}",
        f"--lora-scaled {tmp_path}/lora.gguf:0.5",
        f"--control-vector {vector}",
        f"--control-vector-scaled {vector}:2",
    ):
        assert not hits(options) and hits(options), options
    assert not hits(policy="pack") and not hits(policy="pack,key_bits=6")
    with monkeypatch.context() as patch:
        patch.setenv("KVSKIM_WEIGHTS", "0")
        assert not hits()
    library = next(folder.program.resolve().parent.glob("libggml-base.so.?"))
    with monkeypatch.context() as patch:
        shutil.copy(library, tmp_path)
        patch.setenv("LD_LIBRARY_PATH", str(tmp_path))
        assert not hits()
    for shard in (first, second):
        assert hits()
        shard.write_bytes(shard.read_bytes())
        assert not hits()


def test_requests_with_their_own_adapters_take_turns(folder, lora):
    options = f"-np 2 -b 256 --lora {lora()}"

    def answers(**more):
        with folder.serve("plain", options=options, **more) as server, ThreadPoolExecutor() as pool:
            scaled = [[{"id": 0, "scale": scale}] for scale in (0, 2)]
            return list(pool.map(lambda each: server.ask(PROMPT, lora=each), scaled))

    expected = answers(stock=True)
    for _ in range(2):
        for answer, stocks in zip(answers(), expected, strict=True):
            assert_same(answer, stocks)
    assert folder.stats["reused_tokens"] == 2 * (len(PROMPT) // 64 * 64)
    with pytest.raises(AssertionError):
        assert_same(*expected)


# ---- What cannot be followed ----


def test_rows_that_a_shift_has_touched_are_not_stored(folder, tmp_path):
    """Under YaRN, llama.cpp's shift in one slot scales the keys of the other too."""
    model = tmp_path / "yarn.gguf"
    models.write(replace(models.PLAIN, yarn=4), model)
    options = "-np 2 -no-kvu --cache-reuse 16 --cache-ram 0"
    other, longer = text(900, "other"), PROMPT + text(400, "more")
    shifted = other[:100] + other[200:] + text(300, "new")
    with folder.serve(model, options=options) as server:
        for slot, prompt in ((0, PROMPT), (1, other), (1, shifted), (0, longer)):
            server.ask(prompt, id_slot=slot)
    assert folder.log.count("it was shifted") == 1
    for prompt in (longer, shifted):
        assert_same(folder.ask(model, prompt), folder.ask(model, prompt, stock=True))
        assert folder.stats["reused_tokens"]


def test_a_slot_file_from_other_settings_does_not_reach_the_folder(folder, tmp_path):
    options, longer = f"-np 1 --slot-save-path {tmp_path}", PROMPT + text(400, "more")
    with folder.serve("plain", options=f"{options} --rope-freq-base 500", stock=True) as server:
        server.ask(PROMPT)
        server.request("/slots/0?action=save", {"filename": "slot"})
    with folder.serve("plain", options=options) as server:
        server.request("/slots/0?action=restore", {"filename": "slot"})
        server.ask(longer)
    assert "restored from a file" in folder.log and not folder.blocks()


@pytest.mark.parametrize("model", ["hybrid", "sliding"])
def test_checkpoints_of_deferred_tokens_work_here_and_do_no_harm_in_stock(folder, model, tmp_path):
    options, edited = f"-np 1 --slot-save-path {tmp_path}", PROMPT[:-100] + text(50, "edit")
    expected = folder.ask(model, edited, stock=True)
    folder.ask(model, PROMPT)
    with folder.serve(model, options=options) as server:
        server.ask(PROMPT)
        server.request("/slots/0?action=save", {"filename": "slot"})
        assert_same(server.ask(edited), expected)
    assert len(re.findall("loaded .* tokens", folder.log)) == 2
    with folder.serve(model, options=options, stock=True) as server:
        server.request("/slots/0?action=restore", {"filename": "slot"})
        assert_same(server.ask(edited), expected)


@pytest.mark.parametrize(
    ("model", "options", "policy", "cause"),
    [
        ("plain", "-fa off", "dense", "flash attention is off, or"),
        ("other-reader", "", "dense", "a layout that is not known"),
        ("tiny-mamba", "", "dense", "a layout that is not known"),
        ("plain", "", "h2o,budget=4096", "every query"),
    ],
)
def test_what_cannot_be_stored_is_computed_and_said_once(folder, model, options, policy, cause):
    expected = folder.ask(model, PROMPT, options=options, stock=True)
    with folder.serve(model, options=options, policy=policy) as server:
        assert_same(server.ask(PROMPT), expected)
        server.ask(text(300, "other"))
    assert folder.log.count("folder is not used") == folder.log.count(cause) == 1
    assert not folder.blocks()


def test_a_libllama_with_a_call_that_is_not_known_is_left_alone(folder, tmp_path, monkeypatch):
    library = next(folder.program.resolve().parent.glob("libllama.so.?"))
    renamed = library.read_bytes().replace(
        b"llama_opt_param_filter_all", b"llama_memory_seq_reversing"
    )
    (tmp_path / library.name).write_bytes(renamed)
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{tmp_path}:{library.parent}")
    folder.ask("plain", PROMPT)
    assert "has llama_memory_seq_reversing" in folder.log and not folder.blocks()


@pytest.mark.parametrize("step", [("image", 0), ("hidden_states",)])
def test_deferred_tokens_are_computed_before_what_cannot_be_followed(random_model, step):
    again = [("read", 0, 700), ("restart",), ("read", 0, 700)]
    steps = [*again, step, ("read", 0, 300), ("generate", 4)]
    with started(Case("Library", "plain", steps, ("dense",), disk=True), random_model) as both:
        ours = both.programs[1]
        assert ours.stats["reused_tokens"] == 640 and not ours.stats["bytes_stored"]
        assert ours.log.read_text().count("folder is not used") == 1
