"""Models as people hold them: compiled, with adapters, fresh from training, or sharing a config."""

import kvskim
import pytest
import torch
import transformers
from conftest import assert_same, generate, tiny, tokens


@pytest.fixture
def compile_():
    """Returns torch.compile without code generation, and the names of the traced operations."""
    traced = set()

    def backend(graph, inputs):
        traced.update(getattr(node.target, "__name__", "") for node in graph.graph.nodes)
        return graph.forward

    yield lambda target: torch.compile(target, backend=backend), traced
    torch.compiler.reset()


@pytest.mark.once
@pytest.mark.parametrize("compiled_first", [False, True])
def test_a_compiled_forward(compile_, compiled_first):
    (compiled, traced), model, ids = compile_, tiny(), tokens(20)
    expected = generate(model, ids, 4)
    if not compiled_first:
        kvskim.enable(model)
    model.forward = compiled(model.forward)
    if compiled_first:
        generate(model, ids, 1)
        kvskim.enable(model)
        traced.clear()
    assert_same(generate(model, ids, 4), expected)
    assert_same(model(ids).logits, tiny()(ids).logits)
    assert kvskim.counters(model)["decode_steps"] == 2 * 3
    assert "silu" in traced, "the decoder's layers are still compiled"


def test_a_compiled_wrapper(compile_):
    wrapper = compile_[0](tiny())
    kvskim.enable(wrapper)
    assert_same(wrapper(tokens(20)).logits, tiny()(tokens(20)).logits)
    assert_same(generate(wrapper, tokens(20)), generate(tiny(), tokens(20)))
    assert kvskim.counters(wrapper)["prompt_queries"] == 2 * 2 * 20


@pytest.mark.once
def test_own_attention_inside_a_compiled_function(compile_):
    def both(rows):
        with kvskim.Store(layers=1) as store:
            store.append(0, 2 * rows, rows)
            return store.attend(0, rows) + kvskim.attend(rows, 2 * rows, rows)

    rows = torch.randn(2, 9, 16)
    assert_same(compile_[0](both)(rows), both(rows))


@pytest.mark.once
def test_a_peft_model():
    import peft

    adapter = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], init_lora_weights=False
    )
    model, ids = peft.get_peft_model(tiny(), adapter).eval(), tokens(20)
    expected = generate(model, ids)
    assert not torch.equal(expected[1], generate(tiny(), ids)[1])
    kvskim.enable(model)
    assert_same(generate(model, ids), expected)
    assert kvskim.counters(model)["decode_steps"] == 2 * 11
    kvskim.disable(model)
    assert torch.equal(generate(model, ids)[1], expected[1])


def test_a_checkpoint_saved_with_its_cache_off(tmp_path):
    tiny(use_cache=False).save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    kvskim.enable(model)
    assert_same(generate(model, tokens(20)), generate(tiny(), tokens(20)))
    assert kvskim.counters(model)["decode_steps"] == 2 * 11
    assert model.config.use_cache is model.generation_config.use_cache is False


@pytest.mark.parametrize("built_while_enabled", [False, True])
def test_models_that_share_a_config_are_switched_apart(built_while_enabled):
    first, ids = tiny(), tokens(20)
    expected = generate(first, ids)
    if built_while_enabled:
        kvskim.enable(first)
    second = type(first)(first.config).eval()
    second.load_state_dict(first.state_dict())
    assert second.config is first.config
    switches = [(kvskim.enable, second), (kvskim.enable, first)]
    for switch, model in [*switches, (kvskim.disable, second), (kvskim.disable, first)]:
        switch(model)
        assert_same([generate(own, ids) for own in (first, second)], 2 * [expected])
    assert "kvskim" not in (first.config._attn_implementation, second.config._attn_implementation)
