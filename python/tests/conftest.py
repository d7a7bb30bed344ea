import contextlib
import subprocess
from pathlib import Path

import kvskim._cuda_layer
import kvskim._gpu
import kvskim._native
import kvskim._progress
import pytest
import torch
import transformers

ROOT = Path(__file__).resolve().parent.parent.parent
LETTERS = (ROOT / "examples" / "letters.txt").read_text()
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 97
# Five bits hold a value to about 5%, and these models amplify that.
PACKED_ERROR = 0.15
# By default a logit may be off by 0.22 nats, and a value by 11%.
DEFAULT_PACKED_ERROR = (0.22**2 + 0.11**2) ** 0.5
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    "initializer_range": 0.2,  # large enough for attention to matter
}
MIXED = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
SHARING = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "sliding_window": 12,
    "layer_types": 2 * MIXED["layer_types"],
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 8,
}
FAMILIES = {
    "llama": {},
    "qwen2": {"use_sliding_window": True, **MIXED},
    "qwen3": {},
    "mistral": {"sliding_window": 12},
    "gemma2": {"attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 4, **MIXED},
    "gemma3_text": MIXED,
    "gemma4_text": {"global_head_dim": 32, **SHARING},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_oss": {"num_local_experts": 2, "num_experts_per_tok": 1, **MIXED},  # has sinks
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}
CONTENT, BRANCH = 32, 8
LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": CONTENT,
    "qk_rope_head_dim": BRANCH,
    "head_dim": BRANCH,
    "qk_nope_head_dim": 16,
    "v_head_dim": 24,
    "first_k_dense_replace": 2,
}
LATENT_FAMILIES = {
    "deepseek_v3": {"q_lora_rank": 16},
    "kimi_linear": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_heads": 2,
        "linear_head_dim": 8,
    },
}


def run(*command, **options):
    result = subprocess.run(
        [str(word) for word in command], capture_output=True, text=True, timeout=900, **options
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


def tiny(family="llama", dtype=torch.float32, **changes):
    """Random weights, the same at every call, with transformers' plainest attention."""
    torch.manual_seed(0)
    settings = SHAPE | FAMILIES.get(family, {}) | changes
    config = transformers.AutoConfig.for_model(family, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    return model.to(dtype).eval()


def tokens(length, batch=1, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(2, VOCABULARY, (batch, length), generator=generator)


def with_cache(cache):
    newer = "cache" in transformers.modeling_outputs.CausalLMOutputWithPast.__dataclass_fields__
    return {"cache" if newer else "past_key_values": cache}


@torch.no_grad()
def feed(model, ids, cache, **options):
    return model(ids, **with_cache(cache), **options).logits


def generate(model, ids, new=12, cache=None, **options):
    """The tokens, and the logits that each was chosen from."""
    options.setdefault("attention_mask", (ids != 0).long())
    if cache is not None:
        options |= with_cache(cache)
    result = model.generate(
        ids,
        max_new_tokens=new,
        do_sample=False,
        return_dict_in_generate=True,
        output_logits=True,
        **options,
    )
    return result.sequences, torch.stack(result.logits, 1)


def relative_error(got, expected):
    return float((got - expected).float().norm() / expected.float().norm())


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, atol=2e-4, rtol=0)


@pytest.fixture(autouse=True)
def own_settings_and_log(monkeypatch):
    monkeypatch.delenv("KVSKIM_POLICY", raising=False)
    monkeypatch.setenv("KVSKIM_LOG_SECONDS", "0")
    yield
    kvskim._progress.finish_all()


@pytest.fixture(scope="session")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(REAL_MODEL)


@pytest.fixture
def real_model():
    return transformers.AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)


@pytest.fixture
def gpu(monkeypatch):
    """A device. Without a GPU, CPU tensors stand in, and the kernels run on the shim."""
    if torch.cuda.is_available():
        return "cuda"
    shimmed = kvskim._native.load(ROOT / "build/library/lib/libkvskim_shimmed.so")
    shimmed.shim_trust_pointers()
    monkeypatch.setattr(kvskim._cuda_layer, "library", lambda: shimmed)
    monkeypatch.setattr(kvskim._gpu, "holds", lambda array: isinstance(array, torch.Tensor))
    monkeypatch.setattr(kvskim._gpu, "current_stream", lambda _: contextlib.nullcontext(0))
    return "cpu"
