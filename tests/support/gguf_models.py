"""A language model with random weights, small enough to write in a test."""

import gguf
import numpy as np

WIDTH, HIDDEN_WIDTH, HEAD_COUNT = 64, 128, 4
WORDS = "the a grid model serves waits paused busy idle and".split()  # noqa: SIM905


def write_gguf_model(path, seed=0):
    """It generates only `WORDS`, and never ends a response by itself."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *(f"\u2581{word}" for word in WORDS)]
    kinds = [gguf.TokenType.UNKNOWN, *[gguf.TokenType.CONTROL] * 2, *[gguf.TokenType.BYTE] * 256]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(2048)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN_WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(HEAD_COUNT)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_token_types(kinds + [gguf.TokenType.NORMAL] * len(WORDS))
    writer.add_chat_template("{% for message in messages %}{{ message.content }} {% endfor %}")
    generator = np.random.default_rng(seed)

    def create_matrix(rows, columns):
        return generator.normal(size=(rows, columns)).astype("float32")

    output = np.zeros((len(tokens), WIDTH), "float32")
    half = create_matrix(len(WORDS) // 2, WIDTH)
    output[-len(WORDS) :] = np.concatenate([half, -half])
    tensors = {"token_embd": create_matrix(len(tokens), WIDTH), "output": output}
    tensors |= {name: np.ones(WIDTH, "float32") for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm")}
    tensors |= {f"blk.0.attn_{name}": create_matrix(WIDTH, WIDTH) for name in ("q", "k", "v", "output")}
    tensors |= {f"blk.0.ffn_{name}": create_matrix(HIDDEN_WIDTH, WIDTH) for name in ("gate", "up")}
    tensors["blk.0.ffn_down"] = create_matrix(WIDTH, HIDDEN_WIDTH)
    for name, tensor in tensors.items():
        writer.add_tensor(f"{name}.weight", tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
