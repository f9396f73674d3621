"""DistilGPT2, converted from its publisher's files to the format that llama.cpp loads."""

import json
import sys
from pathlib import Path

import gguf
import numpy
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

from conda import install_lock

REPOSITORY = "distilbert/distilgpt2"


@install_lock("distilgpt2")
def model_file():
    if not (path := Path(sys.prefix) / "distilgpt2.gguf").exists():
        _convert(draft := path.with_suffix(".draft"))
        draft.rename(path)
    return path


def _published(name):
    return Path(hf_hub_download(REPOSITORY, name))


def _convert(target):
    config, writer = json.loads(_published("config.json").read_bytes()), gguf.GGUFWriter(target, "gpt2")
    writer.add_block_count(config["n_layer"])
    writer.add_context_length(config["n_ctx"])
    writer.add_embedding_length(config["n_embd"])
    writer.add_feed_forward_length(4 * config["n_embd"])
    writer.add_head_count(config["n_head"])
    writer.add_layer_norm_eps(config["layer_norm_epsilon"])
    _add_vocabulary(writer, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, config["n_layer"])
    for name, tensor in load_file(_published("model.safetensors")).items():
        # The causal masks have no name there, since llama.cpp makes its own.
        if known := names.get_name(name, try_suffixes=(".weight", ".bias")):
            # The publisher's linear layers hold their weights transposed.
            turned = tensor.T if ".h." in name else tensor
            writer.add_tensor(known, numpy.ascontiguousarray(turned))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_vocabulary(writer, config):
    tokenizer = json.loads(_published("tokenizer.json").read_bytes())
    vocabulary, special = tokenizer["model"]["vocab"], {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in tokens])
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
