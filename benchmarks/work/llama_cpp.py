"""llama.cpp's own benchmark, on the checkpoint's own bfloat16 weights. It needs `llama-bench` on the PATH."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np

from benchmarks.contest import ROOT
from benchmarks.work import Timed, Work
from benchmarks.work.models import folder


def _converted(model: str) -> Path:
    """The model as a GGUF file, without its tokenizer, which the benchmark does not use."""
    import gguf
    import ml_dtypes  # noqa: F401 (it lets safetensors read bfloat16)
    from safetensors.numpy import load_file

    path, source = ROOT / "build" / f"{model.rpartition('/')[2]}.gguf", Path(folder(model))
    if path.exists():
        return path
    path.parent.mkdir(exist_ok=True)
    config, partial = json.loads((source / "config.json").read_text()), path.with_suffix(".part")
    writer = gguf.GGUFWriter(partial, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    pairs = config["hidden_size"] // config["num_attention_heads"] // 2
    for name, tensor in load_file(source / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # its RoPE pairs neighbouring channels
            tensor = tensor.reshape(-1, 2, pairs, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        own_name = names.get_name(name, try_suffixes=(".weight",))
        if tensor.ndim == 1:  # it takes norms in float32 alone
            writer.add_tensor(own_name, tensor.astype(np.float32))
        else:
            writer.add_tensor(own_name, tensor.view(np.uint16), raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return partial.rename(path)


def _bench(model: str, flash: bool, *options: object) -> Work:
    """It times the work itself, after a warm-up, and gives no answer."""
    threads = len(os.sched_getaffinity(0))
    command = [
        "llama-bench",
        "-m",
        _converted(model),
        "-t",
        threads,
        "-fa",
        int(flash),
        "-r",
        1,
        "-o",
        "json",
        *options,
    ]

    def work() -> Timed:
        [result] = json.loads(subprocess.run(list(map(str, command)), capture_output=True, check=True).stdout)
        return Timed(result["avg_ns"] / 1e9, None)

    return work


def decode(model: str, flash: bool) -> Work:
    return _bench(model, flash, "-p", 0, "-n", 64, "-d", 32)


def read_prompt(model: str, flash: bool) -> Work:
    return _bench(model, flash, "-p", 512, "-n", 0)
