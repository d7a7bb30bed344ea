import os
from pathlib import Path

import pytest
import torch
import transformers
from vllm_server import SETTINGS

ROOT = Path(__file__).resolve().parent.parent.parent
MODEL = "ibm-granite/granite-4.0-350m"
VOCABULARY = 97

# The engines of the small models run inside the tests' process.
os.environ |= SETTINGS | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}


def save_tiny(folder, family, **changes):
    torch.manual_seed(0)
    shape = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "initializer_range": 0.2,  # large enough for attention to matter
    }
    config = transformers.AutoConfig.for_model(family, **shape | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model.save_pretrained(folder)
    return model.eval()


@pytest.fixture
def plug_in(monkeypatch):
    """Loads the plug-in as vLLM does, for one test."""
    from kvskim._vllm import register
    from vllm.platforms import current_platform

    def load(policy):
        settle = type(current_platform).check_and_update_config
        monkeypatch.setattr(current_platform, "check_and_update_config", settle)
        with monkeypatch.context() as during:
            during.setenv("KVSKIM_POLICY", policy)
            register()

    return load
