"""Writes a GGUF with random weights, for tests and benchmarks.

Its attention is flat, or sharp at random, so it says nothing about sparsity or quality.
"""

import argparse
import math
from dataclasses import dataclass, replace
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import ArrayLike


@dataclass(frozen=True)
class Shape:
    architecture: str
    layers: int
    embedding: int
    feed_forward: int
    heads: int
    kv_heads: int
    width: int
    vocabulary: int
    window: int = 0  # of every second layer; gemma2 also soft-caps its logits
    weight_type: gguf.GGMLQuantizationType = gguf.GGMLQuantizationType.F32
    content: int = 0  # of an MLA row; kimi-linear's first layer is a linear one
    branch: int = 0
    sharpness: float = 1  # scales the queries, so that a few rows get most attention
    tokenizer: bool = False  # of single bytes, after CONTROL_TOKENS
    experts: int = 0  # all of which each token uses
    long_rope_from: int = 0  # in a larger context, LongRoPE has other factors
    yarn: float = 0  # the factor by which YaRN stretches the context
    rope_gain: float = 1  # RoPE's attention factor, which YaRN multiplies by its own
    shared_layers: int = 0  # gemma4's last ones, which attend the rows of earlier layers

    def is_linear(self, layer: int) -> bool:
        return self.architecture == "kimi-linear" and layer == 0


LINEAR_WIDTH, CONVOLUTION = 32, 4
CONTROL_TOKENS = ["<unk>", "<s>", "</s>", "<|turn|>"]


SHAPES = {
    "tiny": Shape("llama", 2, 128, 128, 6, 2, 64, 256),
    "tiny-text": Shape("llama", 2, 128, 128, 6, 2, 64, 260, sharpness=6, tokenizer=True),
    "tiny-experts": Shape(
        "llama", 2, 128, 128, 6, 2, 64, 260, sharpness=6, tokenizer=True, experts=2
    ),
    "deep-experts": Shape("llama", 24, 64, 32, 2, 1, 64, 260, tokenizer=True, experts=10),
    "tiny-sliding": Shape("gemma2", 2, 128, 128, 4, 2, 64, 256, window=320),
    "tiny-deepseek": Shape("deepseek2", 2, 128, 128, 16, 1, 32, 256, content=96, branch=32),
    "tiny-mamba": Shape("mamba", 2, 128, 0, 0, 0, 0, 260, tokenizer=True),
    "tiny-kimi": Shape("kimi-linear", 3, 128, 128, 16, 1, 32, 256, content=96, branch=32),
}

# These differ in how they use their cache. Attention is sharp enough that a wrong row shows.
PLAIN = Shape("llama", 2, 128, 128, 4, 2, 64, 260, sharpness=2.5, tokenizer=True)
MLA = replace(PLAIN, architecture="deepseek2", kv_heads=1, width=32, content=96, branch=32)
SHAPES |= {
    "plain": PLAIN,
    # Each of llama.cpp's shifts scales all keys by the attention factor again, so it is near 1.
    "yarn": replace(PLAIN, yarn=4, rope_gain=1.005 / (1 + 0.1 * math.log(4))),
    "longrope": replace(PLAIN, long_rope_from=512, rope_gain=1.005),
    "copied-shift": replace(PLAIN, architecture="hunyuan-dense"),
    "sliding": replace(PLAIN, architecture="gemma2", window=320),
    "shared-layers": replace(PLAIN, architecture="gemma4", layers=4, window=320, shared_layers=2),
    "hybrid": replace(MLA, architecture="kimi-linear", layers=3),
    "mla": MLA,
    "other-reader": replace(PLAIN, architecture="minimax-m3", experts=2),
    "deep": replace(PLAIN, layers=16, kv_heads=4, embedding=32, feed_forward=32, sharpness=1),
    "deep-mla": replace(MLA, layers=16, content=480, embedding=32, feed_forward=32, sharpness=1),
    "large-logits": replace(PLAIN, layers=1, sharpness=30),
}

# To time attention in a host: heads as large as real ones, and next to no other work.
TIMED = replace(PLAIN, layers=4, embedding=64, feed_forward=32, sharpness=1)
TIMED_MLA = replace(TIMED, heads=16, kv_heads=1, width=32, content=512, branch=64)
SHAPES |= {
    "timed-sliding": replace(
        TIMED, architecture="gemma2", heads=8, kv_heads=4, width=256, window=1024
    ),
    "timed-hybrid": replace(TIMED_MLA, architecture="kimi-linear"),
    "timed-mla": replace(TIMED_MLA, architecture="deepseek2"),
}


def write_tokenizer(writer: gguf.GGUFWriter) -> None:
    """SentencePiece turns a space into U+2581, so here it takes three tokens."""
    kinds = [gguf.TokenType.CONTROL] * len(CONTROL_TOKENS) + [gguf.TokenType.BYTE] * 256
    writer.add_tokenizer_model("llama")
    writer.add_token_list(CONTROL_TOKENS + [f"<0x{byte:02X}>" for byte in range(256)])
    writer.add_token_types(kinds)
    writer.add_add_space_prefix(False)


def write_metadata(writer: gguf.GGUFWriter, shape: Shape) -> None:
    writer.add_context_length(1 << 17)
    writer.add_block_count(shape.layers)
    writer.add_embedding_length(shape.embedding)
    writer.add_feed_forward_length(shape.feed_forward)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(
        [0 if shape.is_linear(i) else shape.kv_heads for i in range(shape.layers)]
    )
    writer.add_key_length(shape.content + shape.branch or shape.width)
    writer.add_value_length(shape.content or shape.width)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(shape.vocabulary)
    if shape.tokenizer:
        write_tokenizer(writer)
    else:
        writer.add_tokenizer_model("no_vocab")
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(shape.experts)
    if shape.long_rope_from:
        writer.add_rope_scaling_type(gguf.RopeScalingType.LONGROPE)
        writer.add_rope_scaling_orig_ctx_len(shape.long_rope_from)
    if shape.yarn:
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(shape.yarn)
        writer.add_rope_scaling_orig_ctx_len(2048)
    if shape.rope_gain != 1:
        writer.add_rope_scaling_attn_factors(shape.rope_gain)
    if shape.window:
        writer.add_sliding_window(shape.window)
    if shape.architecture == "gemma4":
        writer.add_sliding_window_pattern([i % 2 == 0 for i in range(shape.layers)])
        writer.add_shared_kv_layers(shape.shared_layers)
        writer.add_embedding_length_per_layer_input(0)
        writer.add_key_length_swa(shape.width)
        writer.add_value_length_swa(shape.width)
    if shape.architecture == "minimax-m3":
        writer.add_leading_dense_block_count(1)
        writer.add_expert_feed_forward_length(shape.feed_forward)
        writer.add_expert_shared_count(1)
        writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
        # The indexer picks every block, so that rounding cannot change its choice.
        indexer = {"head_count": shape.kv_heads, "key_length": shape.width, "top_k": 1 << 17}
        for key, value in (indexer | {"block_size": 64, "local_blocks": 1}).items():
            writer.add_uint32(f"minimax-m3.attention.indexer.{key}", value)
    if shape.content:
        writer.add_key_length_mla(shape.width + shape.branch)
        writer.add_value_length_mla(shape.width)
        writer.add_kv_lora_rank(shape.content)
        writer.add_q_lora_rank(0)
        writer.add_rope_dimension_count(shape.branch)
        writer.add_leading_dense_block_count(shape.layers)
        writer.add_expert_feed_forward_length(shape.feed_forward)
        writer.add_expert_shared_count(0)
        writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
    if shape.architecture == "mamba":
        writer.add_ssm_conv_kernel(CONVOLUTION)
        writer.add_ssm_inner_size(2 * shape.embedding)
        writer.add_ssm_state_size(LINEAR_WIDTH)
        writer.add_ssm_time_step_rank(LINEAR_WIDTH)
    if shape.is_linear(0):
        writer.add_ssm_conv_kernel(CONVOLUTION)
        writer.add_kda_head_dim(LINEAR_WIDTH)


def attention_matrices(shape: Shape, layer: int) -> dict[str, tuple[int, ...]]:
    width = LINEAR_WIDTH if shape.is_linear(layer) else shape.width
    inner, outer = shape.heads * width, shape.embedding
    if shape.is_linear(layer):
        own: dict[str, tuple[int, ...]] = {"ssm_beta": (shape.heads, outer)}
        own |= {f"attn_{part}": (inner, outer) for part in "qkv"}
        own |= {f"ssm_conv1d_{part}": (inner, 1, CONVOLUTION) for part in "qkv"}
        own |= {f"ssm_{gate}_a": (width, outer) for gate in "fg"}
        own |= {f"ssm_{gate}_b": (inner, width) for gate in "fg"}
    elif shape.content:
        own = {
            "attn_q": (shape.heads * (width + shape.branch), outer),
            "attn_kv_a_mqa": (shape.content + shape.branch, outer),
            "attn_k_b": (shape.heads, shape.content, width),
            "attn_v_b": (shape.heads, width, shape.content),
        }
    else:
        own = {"attn_q": (inner, outer)}
        own |= {f"attn_{part}": (shape.kv_heads * width, outer) for part in "kv"}
    return own | {"attn_output": (outer, inner)}


def write_weights(writer: gguf.GGUFWriter, shape: Shape, seed: int) -> None:
    random = np.random.default_rng(seed)

    def matrix(name: str, *sizes: int) -> None:
        weights = random.standard_normal(sizes, np.float32) / np.float32(sizes[-1] ** 0.5)
        weights *= shape.sharpness if name.endswith("attn_q") else 1
        stored = gguf.quantize(weights, shape.weight_type)
        writer.add_tensor(f"{name}.weight", stored, raw_dtype=shape.weight_type)

    def norm(name: str, width: int = shape.embedding, scale: ArrayLike = 1) -> None:
        writer.add_tensor(f"{name}.weight", np.full(width, scale, np.float32))

    def feed_forward(name: str, suffix: str = "", *stack: int) -> None:
        matrix(f"{name}_gate{suffix}", *stack, shape.feed_forward, shape.embedding)
        matrix(f"{name}_up{suffix}", *stack, shape.feed_forward, shape.embedding)
        matrix(f"{name}_down{suffix}", *stack, shape.embedding, shape.feed_forward)

    def minimax_sparse_layer(name: str) -> None:
        feed_forward(f"{name}.ffn", "_shexp")
        writer.add_tensor(f"{name}.exp_probs_b.bias", np.zeros(shape.experts, np.float32))
        for part, heads in {"q": shape.kv_heads, "k": 1}.items():
            matrix(f"{name}.indexer.{part}_proj", heads * shape.width, shape.embedding)
            norm(f"{name}.indexer.{part}_norm", shape.width)

    def mamba_layer(name: str, inner: int) -> None:
        matrix(f"{name}_in", 2 * inner, shape.embedding)
        matrix(f"{name}_conv1d", inner, CONVOLUTION)
        matrix(f"{name}_x", 3 * LINEAR_WIDTH, inner)
        matrix(f"{name}_dt", inner, LINEAR_WIDTH)
        matrix(f"{name}_out", shape.embedding, inner)
        writer.add_tensor(f"{name}_a", -np.ones((inner, LINEAR_WIDTH), np.float32))
        for part in ("conv1d.bias", "dt.bias", "d"):
            writer.add_tensor(f"{name}_{part}", np.zeros(inner, np.float32))

    matrix("token_embd", shape.vocabulary, shape.embedding)
    is_minimax = shape.architecture == "minimax-m3"
    if shape.architecture == "gemma4":
        norm("rope_freqs", shape.width // 2)
    if shape.content or is_minimax:
        matrix("output", shape.vocabulary, shape.embedding)
    norm("output_norm")
    for name, factor in {"short": 1, "long": 8}.items() if shape.long_rope_from else ():
        writer.add_tensor(f"rope_factors_{name}.weight", np.full(shape.width // 2, factor, "f4"))
    for layer in range(shape.layers):
        norm(f"blk.{layer}.attn_norm")
        if shape.architecture == "mamba":
            mamba_layer(f"blk.{layer}.ssm", 2 * shape.embedding)
            continue
        for name, sizes in attention_matrices(shape, layer).items():
            matrix(f"blk.{layer}.{name}", *sizes)
        if shape.is_linear(layer):
            norm(f"blk.{layer}.ssm_norm", LINEAR_WIDTH)
            writer.add_tensor(f"blk.{layer}.ssm_a", -np.ones((shape.heads, 1), np.float32))
            writer.add_tensor(
                f"blk.{layer}.ssm_dt.bias", np.zeros(shape.heads * LINEAR_WIDTH, "f4")
            )
        elif shape.content:
            norm(f"blk.{layer}.attn_kv_a_norm", shape.content)
        norm(f"blk.{layer}.ffn_norm")
        if shape.architecture in ("gemma4", "hunyuan-dense", "minimax-m3"):
            unscaled = shape.width**-0.5 if shape.architecture == "gemma4" else 1
            norm(f"blk.{layer}.attn_q_norm", shape.width, shape.sharpness * unscaled)
            norm(f"blk.{layer}.attn_k_norm", shape.width, random.uniform(0.5, 1.4, shape.width))
        if is_minimax and layer:
            minimax_sparse_layer(f"blk.{layer}")
        if shape.experts and (layer or not is_minimax):
            matrix(f"blk.{layer}.ffn_gate_inp", shape.experts, shape.embedding)
            feed_forward(f"blk.{layer}.ffn", "_exps", shape.experts)
        else:
            feed_forward(f"blk.{layer}.ffn")
        if shape.architecture in ("gemma2", "gemma4"):
            norm(f"blk.{layer}.post_attention_norm")
            norm(f"blk.{layer}.post_ffw_norm")


def write(shape: Shape, path: Path, template: str = "", seed: int = 0, split: bool = False) -> None:
    """With `split`, the weights go in a second file, after one of metadata alone."""
    writer = gguf.GGUFWriter(
        path, shape.architecture, split_max_tensors=1000 * split, small_first_shard=split
    )
    write_metadata(writer, shape)
    if template:
        writer.add_chat_template(template)
    write_weights(writer, shape, seed)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("path", type=Path)
    arguments = parser.parse_args()
    write(SHAPES[arguments.shape], arguments.path)


if __name__ == "__main__":
    main()
