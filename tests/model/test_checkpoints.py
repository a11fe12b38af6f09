"""Variants of the tiny checkpoints: valid ones give the same answers, and faulty ones are refused."""

import json
import math
import os
import shutil
import struct
from dataclasses import replace

import pytest

from support import TINY
from support.checkpoints import Stored, read_checkpoint, write_checkpoint

LAYERS = {"tiny-flash": "model.language_model.layers.", "tiny-dsa": "model.layers."}
FLASH = LAYERS["tiny-flash"]
DRAFTS = ["--speculative-config.method", "mtp"]  # an MTP layer is checked only if it is loaded


def read_tiny(model):
    return json.loads((TINY / model / "config.json").read_text()), read_checkpoint(TINY / model)


def refusal(glim, folder, *flags):
    result = glim.run(
        "serve", folder, "--skip-tokenizer-init", "--device", glim.device, "--port", 0, *flags, timeout=60
    )
    assert result.returncode != 0
    return result.stderr


def assert_answers(glim, folder, model, *flags):
    """Checks the first cases against transformers' tokens, and returns the server's log."""
    cases = json.loads((TINY / model / "expected.json").read_text())[:3]
    with glim.serve(folder, "--skip-tokenizer-init", "--max-num-seqs", 2, *flags) as server:
        for case in cases:
            reply = server.post(
                "/v1/completions", prompt=case["prompt_ids"], max_tokens=len(case["output_ids"]),
                temperature=0, return_token_ids=True,
            )  # fmt: skip
            assert reply["choices"][0]["token_ids"] == case["output_ids"]
        return server.log


# ---- Valid variants ----


def e4m3_value(code):
    exponent, mantissa = code >> 3 & 15, code & 7
    magnitude = math.ldexp(8 + mantissa, exponent - 10) if exponent else math.ldexp(mantissa, -9)
    return -magnitude if code & 0x80 else magnitude


def dequantised(weight, scales):
    n_out, n_in = weight.shape
    halves = [bytearray(), bytearray()]  # the low and the high byte of each BF16
    tables = []
    for (scale,) in struct.iter_unpack("<f", scales.data):
        singles = struct.pack("<256f", *(e4m3_value(code) * scale for code in range(256)))
        rounded = struct.pack("<256I", *(bits + 0x8000 for bits in struct.unpack("<256I", singles)))
        tables.append((rounded[2::4], rounded[3::4]))
    for row in range(n_out):
        for column in range(0, n_in, 128):
            codes = weight.data[row * n_in + column : row * n_in + min(column + 128, n_in)]
            for half, table in zip(halves, tables[row // 128 * scales.shape[1] + column // 128], strict=True):
                half += codes.translate(table)
    data = bytearray(2 * n_out * n_in)
    data[0::2], data[1::2] = halves
    return Stored("BF16", weight.shape, bytes(data))


def dequantise(tensors, part):
    for name in [name for name in tensors if part in name and name + "_scale_inv" in tensors]:
        tensors[name] = dequantised(tensors[name], tensors.pop(name + "_scale_inv"))


@pytest.mark.parametrize("model", LAYERS)
def test_a_bf16_checkpoint_gives_the_same_answers(glim, tmp_path, model):
    config, tensors = read_tiny(model)
    del config["quantization_config"]
    dequantise(tensors, "")
    assert_answers(glim, write_checkpoint(tmp_path, config, tensors), model)


def test_the_format_is_decided_for_each_tensor_whatever_the_config_lists(glim, tmp_path):
    config, tensors = read_tiny("tiny-dsa")
    dequantise(tensors, "layers.1.mlp.experts.")
    dequantise(tensors, "layers.0.self_attn.o_proj")
    assert_answers(glim, write_checkpoint(tmp_path, config, tensors), "tiny-dsa")


@pytest.mark.parametrize("model", LAYERS)
def test_one_file_without_mtp_or_vision_gives_the_same_answers(glim, tmp_path, model):
    config, tensors = read_tiny(model)
    left = (f"{LAYERS[model]}{config.get('text_config', config)['num_hidden_layers']}.", "model.visual.")
    tensors = {name: t for name, t in tensors.items() if not name.startswith(left)}
    log = assert_answers(glim, write_checkpoint(tmp_path, config, tensors, n_shards=1), model)
    assert f"{len(tensors)} tensors in 1 file: {len(tensors)} used" in log


def test_the_text_only_variant_of_flash_gives_the_same_answers_with_mtp(glim, tmp_path):
    config, tensors = read_tiny("tiny-flash")
    config = config["text_config"] | {
        "architectures": ["Glm5NextForCausalLM"],
        "quantization_config": config["quantization_config"],
    }
    tensors = {
        name.replace("model.language_model.", "model."): t
        for name, t in tensors.items()
        if not name.startswith("model.visual.")
    }
    folder = write_checkpoint(tmp_path, config, tensors)
    log = assert_answers(glim, folder, "tiny-flash", "--speculative-config", '{"method": "mtp"}')
    assert "Glm5NextForCausalLM" in log
    assert f"{len(tensors)} used" in log


def test_a_default_vision_config_matters_only_if_the_encoder_is_loaded(glim, tmp_path):
    """transformers writes one, with a width of 1536, when it saves a checkpoint that has no vision encoder."""
    config, tensors = read_tiny("tiny-flash")
    config["vision_config"] = {"model_type": "glm5_next_vision", "out_hidden_size": 1536}
    tensors = {name: t for name, t in tensors.items() if not name.startswith("model.visual.")}
    assert_answers(glim, write_checkpoint(tmp_path, config, tensors), "tiny-flash")
    assert (
        "--language-model-only"
        in glim.run("plan", tmp_path, "--skip-tokenizer-init", "--load-format", "dummy").stderr
    )


def test_dummy_weights_need_only_a_config(glim, tmp_path):
    shutil.copy(TINY / "tiny-flash/config.json", tmp_path)
    assert "has no weights" in refusal(glim, tmp_path)
    with glim.serve(
        tmp_path, "--skip-tokenizer-init", "--load-format", "dummy", "--max-num-seqs", 2
    ) as server:
        reply = server.post("/v1/completions", prompt=[5, 6, 7], max_tokens=8, ignore_eos=True, logprobs=1)
    logprobs = reply["choices"][0]["logprobs"]["token_logprobs"]
    assert len(logprobs) == 8
    assert all(-15 < logprob < -1 for logprob in logprobs)


# ---- Faulty checkpoints. A loader must never skip a tensor that it does not know. ----


@pytest.mark.parametrize(
    "name",
    [
        "lm_head.weight",
        FLASH + "0.self_attn.k_conv1d.weight",
        FLASH + "1.self_attn.indexer.index_kpool_compress_ape",
        FLASH + "2.mlp.experts.0.up_proj.weight",
        FLASH + "3.mlp.experts.7.down_proj.weight_scale_inv",
        FLASH + "4.eh_proj.weight",
    ],
)
def test_a_missing_tensor_is_named(glim, tmp_path, name):
    config, tensors = read_tiny("tiny-flash")
    del tensors[name]
    assert f"missing tensor {name}\n" in refusal(glim, write_checkpoint(tmp_path, config, tensors), *DRAFTS)


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("tiny-flash", FLASH + "0.self_attn.o_proj.bias"),
        ("tiny-flash", FLASH + "1.mlp.experts.8.up_proj.weight"),
        ("tiny-flash", FLASH + "1.mlp.experts.01.up_proj.weight"),
        ("tiny-flash", FLASH + "4.hc_attn_base"),
        ("tiny-flash", FLASH + "5.input_layernorm.weight"),
        ("tiny-flash", "model.visual.blocks.0.attn.sinks"),
        ("tiny-dsa", "model.layers.2.self_attn.indexer.k_norm.weight"),
        ("tiny-dsa", "model.visual.post_layernorm.weight"),
    ],
)
def test_an_extra_tensor_is_named(glim, tmp_path, model, name):
    config, tensors = read_tiny(model)
    tensors[name] = Stored("BF16", (128,))
    assert f"unknown tensor {name}\n" in refusal(glim, write_checkpoint(tmp_path, config, tensors), *DRAFTS)


def test_a_renamed_tensor_is_named_both_ways(glim, tmp_path):
    config, tensors = read_tiny("tiny-flash")
    old, new = FLASH + "2.hc_attn_fn", FLASH + "2.hc_attention_fn"
    tensors[new] = tensors.pop(old)
    message = refusal(glim, write_checkpoint(tmp_path, config, tensors))
    assert f"missing tensor {old}; unknown tensor {new}" in message


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("0.self_attn.o_proj.weight", {"shape": (512, 256)}, "but config.json implies [256, 512]"),
        ("1.self_attn.q_a_proj.weight_scale_inv", {"shape": (2, 1)}, "has shape [2, 1]"),
        ("4.hnorm.weight", {"shape": (256, 1)}, "has shape [256, 1]"),
        ("0.self_attn.q_proj.weight", {"dtype": "I32", "data": None}, "is I32"),
        ("0.input_layernorm.weight", {"dtype": "F8_E4M3", "data": None}, "is F8_E4M3, but must be BF16"),
        ("1.self_attn.o_proj.weight", {"dtype": "BF16", "data": None}, "scales a weight that is BF16"),
    ],
)  # fmt: skip
def test_a_wrong_shape_or_type_is_named(glim, tmp_path, name, changes, cause):
    config, tensors = read_tiny("tiny-flash")
    tensors[FLASH + name] = replace(tensors[FLASH + name], **changes)
    message = refusal(glim, write_checkpoint(tmp_path, config, tensors), *DRAFTS)
    assert FLASH + name in message
    assert cause in message


def test_one_expert_of_another_type_is_named(glim, tmp_path):
    config, tensors = read_tiny("tiny-dsa")
    dequantise(tensors, "layers.1.mlp.experts.3.up_proj")
    assert "experts.3.up_proj.weight is bf16" in refusal(glim, write_checkpoint(tmp_path, config, tensors))


def test_a_truncated_or_absent_shard_is_named(glim, tmp_path):
    shard = write_checkpoint(tmp_path, *read_tiny("tiny-dsa")) / "model-00002-of-00003.safetensors"
    os.truncate(shard, shard.stat().st_size - 1)
    message = refusal(glim, tmp_path)
    assert shard.name in message
    assert "truncated" in message
    shard.unlink()
    assert f"{shard.name}: cannot open" in refusal(glim, tmp_path)


def test_an_unknown_architecture_is_named(glim, tmp_path):
    config, tensors = read_tiny("tiny-dsa")
    write_checkpoint(tmp_path, config | {"architectures": ["Glm4MoeForCausalLM"]}, tensors)
    assert 'unknown architecture "Glm4MoeForCausalLM"' in refusal(glim, tmp_path)


def test_a_faulty_generation_config_is_named(glim, tmp_path):
    write_checkpoint(tmp_path, *read_tiny("tiny-dsa"))
    (tmp_path / "generation_config.json").write_text('{"top_p": 2}')
    assert "generation_config.json: " in refusal(glim, tmp_path)


@pytest.mark.parametrize(("field", "value", "neutral"), [("min_p", 1, 0), ("repetition_penalty", 0.01, 1)])
def test_the_generation_config_gives_sampling_defaults(glim, tmp_path, field, value, neutral):
    write_checkpoint(tmp_path, *read_tiny("tiny-dsa"))
    (tmp_path / "generation_config.json").write_text(json.dumps({field: value, "temperature": 2}))
    with glim.serve(tmp_path, "--skip-tokenizer-init", "--max-num-seqs", 2) as server:

        def sample(**fields):
            request = {
                "prompt": list(range(300, 320)),
                "seed": 1,
                "ignore_eos": True,
                "return_token_ids": True,
            }
            return server.post("/v1/completions", **request, **fields)["choices"][0]["token_ids"]

        assert sample() == sample(**{field: value}) != sample(**{field: neutral})
