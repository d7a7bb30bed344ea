"""Writes a GGUF with random weights and no tokenizer, for timing dense attention and for tests.

Its attention is flat, so it says nothing about sparsity or quality.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np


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


SHAPES = {
    "bench": Shape("llama", 4, 1024, 4096, 32, 8, 128, 4096, 0, gguf.GGMLQuantizationType.Q8_0),
    "tiny": Shape("llama", 2, 128, 128, 6, 2, 64, 256),
    "tiny-sliding": Shape("gemma2", 2, 128, 128, 4, 2, 64, 256, window=320),
}


def write_metadata(writer: gguf.GGUFWriter, shape: Shape) -> None:
    writer.add_context_length(1 << 17)
    writer.add_block_count(shape.layers)
    writer.add_embedding_length(shape.embedding)
    writer.add_feed_forward_length(shape.feed_forward)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.width)
    writer.add_value_length(shape.width)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(shape.vocabulary)
    writer.add_tokenizer_model("no_vocab")
    if shape.window:
        writer.add_sliding_window(shape.window)


def write_weights(writer: gguf.GGUFWriter, shape: Shape) -> None:
    random = np.random.default_rng(0)

    def matrix(name: str, rows: int, columns: int) -> None:
        weights = random.standard_normal((rows, columns), np.float32) / np.float32(columns**0.5)
        stored = gguf.quantize(weights, shape.weight_type)
        writer.add_tensor(f"{name}.weight", stored, raw_dtype=shape.weight_type)

    def norm(name: str) -> None:
        writer.add_tensor(f"{name}.weight", np.ones(shape.embedding, np.float32))

    matrix("token_embd", shape.vocabulary, shape.embedding)
    norm("output_norm")
    for layer in range(shape.layers):
        norm(f"blk.{layer}.attn_norm")
        matrix(f"blk.{layer}.attn_q", shape.heads * shape.width, shape.embedding)
        matrix(f"blk.{layer}.attn_k", shape.kv_heads * shape.width, shape.embedding)
        matrix(f"blk.{layer}.attn_v", shape.kv_heads * shape.width, shape.embedding)
        matrix(f"blk.{layer}.attn_output", shape.embedding, shape.heads * shape.width)
        norm(f"blk.{layer}.ffn_norm")
        matrix(f"blk.{layer}.ffn_gate", shape.feed_forward, shape.embedding)
        matrix(f"blk.{layer}.ffn_up", shape.feed_forward, shape.embedding)
        matrix(f"blk.{layer}.ffn_down", shape.embedding, shape.feed_forward)
        if shape.architecture == "gemma2":
            norm(f"blk.{layer}.post_attention_norm")
            norm(f"blk.{layer}.post_ffw_norm")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("path", type=Path)
    arguments = parser.parse_args()
    shape = SHAPES[arguments.shape]
    writer = gguf.GGUFWriter(arguments.path, shape.architecture)
    write_metadata(writer, shape)
    write_weights(writer, shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
