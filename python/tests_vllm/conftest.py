import os
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import torch
import transformers
from vllm_server import SETTINGS

ROOT = Path(__file__).resolve().parent.parent.parent
MODEL = "ibm-granite/granite-4.0-350m"
VOCABULARY = 97

# Engines run inside the tests' process, since each new one takes long to import vLLM.
os.environ |= SETTINGS | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "KVSKIM_CHECK_INDEX": "1"}
os.environ.pop("KVSKIM_POLICY", None)


@pytest.fixture(scope="session", autouse=True)
def several_engines_in_one_process():
    from vllm.model_executor.models import registry
    from vllm.platforms import current_platform

    # Each engine would scan all modules again, and trip over those that n-gram drafting loads.
    current_platform.register_triton_kernel_overrides()
    current_platform.register_triton_kernel_overrides = lambda: None
    # It would import vLLM again in a new process for each architecture that it looks at.
    registry._run_in_subprocess = lambda inspect: inspect()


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


@contextmanager
def plugged_in(policy):
    """Loads the plug-in as vLLM does, and then takes all that it registered out again."""
    from kvskim._vllm import register
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.selector import _cached_get_attn_backend

    with pytest.MonkeyPatch.context() as patch:
        settle = type(current_platform).check_and_update_config
        patch.setattr(current_platform, "check_and_update_config", settle)
        with patch.context() as during:
            during.setenv("KVSKIM_POLICY", policy)
            register()
        yield
    AttentionBackendEnum.CPU_ATTN.clear_override()
    _cached_get_attn_backend.cache_clear()


@pytest.fixture
def plug_in():
    with ExitStack() as loaded:
        yield lambda policy: loaded.enter_context(plugged_in(policy))


@contextmanager
def started(model, **options):
    from vllm import LLM

    engine = LLM(str(model), enforce_eager=True, **options)
    try:
        yield engine
    finally:
        engine.llm_engine.engine_core.shutdown()


def counters_of(engine):
    (counters,) = engine.collective_rpc(lambda worker: worker._layers.counters())
    return counters
