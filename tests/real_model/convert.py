"""Downloads a SmolLM2 model and writes it as 8-bit GGUF: `python convert.py NAME FILE`.

It runs in an environment of its own, so it imports nothing from this checkout. llama.cpp's own
converter would need PyTorch.
"""

import json
import sys
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401 (Teaches numpy the weights' type, bfloat16.)
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import safe_open


def describe_shape(writer, config):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def describe_tokenizer(writer, folder):
    vocabulary = gguf.BpeVocab(folder)
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    controls = {token["content"] for token in added}
    tokens = [text for text, _, _ in vocabulary.all_tokens()]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if text in controls else gguf.TokenType.NORMAL for text in tokens]
    )
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)
    writer.add_add_bos_token(False)


def interleave(matrix, heads):
    """Transformers rotates the two halves of a head's rows, and llama.cpp neighbouring rows."""
    halves = np.arange(len(matrix)).reshape(heads, 2, -1)
    return matrix[halves.transpose(0, 2, 1).ravel()]


def add_weights(writer, config, path):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    eight_bits = gguf.GGMLQuantizationType.Q8_0
    with safe_open(path, "numpy") as weights:
        for name in weights.offset_keys():
            tensor = weights.get_tensor(name).astype(np.float32)
            if ".q_proj." in name:
                tensor = interleave(tensor, config["num_attention_heads"])
            elif ".k_proj." in name:
                tensor = interleave(tensor, config["num_key_value_heads"])
            new_name = names.get_name(name, try_suffixes=[".weight"])
            if tensor.ndim == 1:
                writer.add_tensor(new_name, tensor)
            else:
                writer.add_tensor(new_name, gguf.quantize(tensor, eight_bits), raw_dtype=eight_bits)


def convert(model, target):
    needed = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
    files = {name: Path(hf_hub_download(model, name)) for name in needed}
    config = json.loads(files["config.json"].read_text())
    writer = gguf.GGUFWriter(target, "llama")
    describe_shape(writer, config)
    describe_tokenizer(writer, files["tokenizer.json"].parent)
    add_weights(writer, config, files["model.safetensors"])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    convert(*sys.argv[1:])
