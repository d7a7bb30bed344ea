"""A model that shows any attention to another request's rows.

Each word belongs to a family, and the model goes on in the family of the last word. Values carry
only the family, so the evidence for another family is exactly zero unless one of its rows was
attended. A trace of it makes the model say that family's alarm.
"""

import gguf
import numpy as np

FAMILIES, WORDS, CONTEXT = 16, 24, 512
FIRST_ALARM = 3
FIRST_WORD = FIRST_ALARM + FAMILIES
EMBEDDING, HEADS, KV_HEADS, WIDTH, LAYERS = 128, 4, 2, 64, 2
FAMILY, EVIDENCE = slice(0, FAMILIES), slice(FAMILIES, 2 * FAMILIES)


def words_of(family):
    return range(FIRST_WORD + family * WORDS, FIRST_WORD + (family + 1) * WORDS)


def weights():
    random = np.random.default_rng(0)
    identity = np.eye(FAMILIES)

    def noise(rows):
        matrix = random.standard_normal((rows, EMBEDDING))
        matrix[:, : EVIDENCE.stop] = 0
        return matrix

    embedding, output = (noise(FIRST_WORD + FAMILIES * WORDS) for _ in range(2))
    embedding[FIRST_WORD:, FAMILY] = identity.repeat(WORDS, axis=0)
    output[FIRST_WORD:, FAMILY] = 1e3 * identity.repeat(WORDS, axis=0)
    output[FIRST_ALARM:FIRST_WORD, EVIDENCE] = 1e20 * identity
    values, gather = np.zeros((KV_HEADS, WIDTH, EMBEDDING)), np.zeros((EMBEDDING, HEADS, WIDTH))
    values[:, FAMILY, FAMILY] = identity
    gather[EVIDENCE, :, FAMILY] = identity[:, None, :] / HEADS
    ones, zeros = np.ones(EMBEDDING), np.zeros((EMBEDDING, EMBEDDING))
    yield from {"token_embd": embedding, "output": output, "output_norm": ones}.items()
    for layer in range(LAYERS):
        own = {"attn_norm": ones, "ffn_norm": ones}
        own |= {"attn_q": noise(HEADS * WIDTH) / 5, "attn_k": noise(KV_HEADS * WIDTH) / 5}
        own |= {
            "attn_v": values.reshape(-1, EMBEDDING),
            "attn_output": gather.reshape(EMBEDDING, -1),
        }
        own |= {f"ffn_{part}": zeros for part in ("gate", "up", "down")}
        yield from ((f"blk.{layer}.{name}", matrix) for name, matrix in own.items())


def write(path):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(CONTEXT)
    writer.add_block_count(LAYERS)
    writer.add_embedding_length(EMBEDDING)
    writer.add_feed_forward_length(EMBEDDING)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_key_length(WIDTH)
    writer.add_value_length(WIDTH)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([f"w{token}" for token in range(FIRST_WORD + FAMILIES * WORDS)])
    for name, matrix in weights():
        writer.add_tensor(f"{name}.weight", matrix.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
