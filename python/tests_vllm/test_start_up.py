"""What is refused before any weights load."""

from types import SimpleNamespace

import pytest
import transformers
import vllm
from conftest import save_tiny
from kvskim import ArgumentError, UnsupportedError
from vllm import EngineArgs
from vllm.config import KVTransferConfig

pytestmark = pytest.mark.each_release


def configure(folder, **options):
    arguments = EngineArgs(str(folder), skip_tokenizer_init=True, max_model_len=256, **options)
    return arguments.create_engine_config()


@pytest.mark.parametrize("policy", ["graphkv", "snapkv,budget=512", "streaming", "vestige"])
def test_a_policy_with_state_for_each_sequence(plug_in, policy):
    with pytest.raises(UnsupportedError, match=r"KVSKIM_POLICY: .* once for each sequence"):
        plug_in(policy)


def test_pack(plug_in):
    with pytest.raises(UnsupportedError, match=r"KVSKIM_POLICY: pack cannot shrink"):
        plug_in("pack")


def test_a_misspelt_policy(plug_in):
    with pytest.raises(ArgumentError, match=r"KVSKIM_POLICY: .*miora.*moira"):
        plug_in("miora")


def test_a_wrong_interval_for_the_log(plug_in, monkeypatch):
    monkeypatch.setenv("KVSKIM_LOG_SECONDS", "-3")
    with pytest.raises(ArgumentError, match="KVSKIM_LOG_SECONDS is '-3'"):
        plug_in("dense")


@pytest.mark.parametrize("version", ["0.31.0", "0.37.0", "0.320.0", "dev"])
def test_an_untested_version(plug_in, monkeypatch, version):
    monkeypatch.setattr(vllm, "__version__", version)
    plug_in(" ")
    with pytest.raises(UnsupportedError, match=f"vLLM {version} is installed"):
        plug_in("dense")


def test_the_policy_reaches_workers_in_the_configuration(plug_in, tmp_path):
    save_tiny(tmp_path, "llama")
    plug_in(" Moira, gamma=0.9\r\n")
    config = configure(tmp_path, additional_config={"other": 1})
    assert config.additional_config == {"other": 1, "kvskim_policy": "moira,gamma=0.9"}


CONNECTOR = KVTransferConfig(kv_connector="ExampleConnector", kv_role="kv_both")


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"kv_cache_dtype": "fp8"}, "KV cache in fp8"),
        ({"block_size": 32}, "blocks of 32 tokens"),
        ({"kv_transfer_config": CONNECTOR}, "KV connectors"),
        ({"kv_offloading_size": 1}, "offloading"),
        ({"worker_cls": "my.Worker"}, "my.Worker"),
    ],
)
def test_options(plug_in, tmp_path, options, named):
    save_tiny(tmp_path, "llama")
    plug_in("skim")
    with pytest.raises(UnsupportedError, match=named):
        configure(tmp_path, **options)


@pytest.mark.parametrize(
    ("family", "architecture", "options", "named"),
    [
        ("deepseek_v3", "DeepseekV3ForCausalLM", {}, "MLA"),
        ("mamba2", "Mamba2ForCausalLM", {}, "no attention layer"),
    ],
)
def test_models(plug_in, tmp_path, family, architecture, options, named):
    config = transformers.AutoConfig.for_model(family, architectures=[architecture], **options)
    config.save_pretrained(tmp_path)
    plug_in("skim")
    with pytest.raises(UnsupportedError, match=named):
        configure(tmp_path)


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("llama", {"head_dim": 512}),
        ("llama", {"head_dim": 36}),
        ("gemma4_text", {"global_head_dim": 512}),
    ],
)
def test_a_head_that_only_the_cpu_takes(plug_in, tmp_path, monkeypatch, family, sizes):
    from kvskim._vllm import config

    architecture = {"llama": "LlamaForCausalLM", "gemma4_text": "Gemma4ForCausalLM"}[family]
    transformers.AutoConfig.for_model(
        family, architectures=[architecture], **sizes
    ).save_pretrained(tmp_path)
    plug_in("skim")
    configure(tmp_path)
    monkeypatch.setattr(config, "current_platform", SimpleNamespace(is_cuda=lambda: True))
    with pytest.raises(UnsupportedError, match=f"head_dim of {max(sizes.values())} on a GPU"):
        configure(tmp_path)
