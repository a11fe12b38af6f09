"""The tiny models in the safetensors formats of popular uploads, against the same weights dequantised."""

import json
import re

import numpy as np
import pytest

from support import TINY
from support.checkpoints import INDEX, Stored, read_checkpoint
from support.float_models import (
    SMALL,
    as_stored,
    assert_answers,
    assert_scores,
    exact_flags,
    need_judge,
    plain_logprobs,
    write_model,
)
from support.uploads import UPLOADS, make_upload

MODEL = "tiny-dsa"
# These run on two ranks, which read slices of some matrices and the whole of the others.
SLICED = ("modelopt-mixed", "int4-int8-mix", "gptq-asymmetric", "awq")
EXPERT = "model.layers.1.mlp.experts.5.up_proj."


def refusal(glim, folder, *flags):
    result = glim.run("chat", folder, "--device", glim.device, *SMALL, *flags)
    assert result.returncode == 1, result.stderr
    return result.stderr


@pytest.mark.parametrize(
    ("upload", "model", "judge", "n_ranks"),
    [
        *((upload, MODEL, "glim", 2) for upload in SLICED),
        *(
            pytest.param(x, "tiny-flash", "glim", 1, marks=pytest.mark.heavy)
            for x in UPLOADS
            if x not in SLICED
        ),
        *((upload, "tiny-flash", "transformers", 1) for upload in UPLOADS),
    ],
)
def test_an_upload_matches_its_dequantised_weights(glim, tmp_path, upload, model, judge, n_ranks):
    need_judge(judge)
    n_ranks = n_ranks if glim.device == "cpu" else 1
    config, tensors, arrays = make_upload(model, upload)
    expected = plain_logprobs(judge, glim, tmp_path / "plain", model, arrays)
    folder = write_model(tmp_path / "upload", model, config, tensors)
    # This upload is nearly all FP8. Hopper's kernels then quantise the activations, and the portable ones do not.
    rounds_to_fp8 = glim.device != "cpu" and upload == "modelopt-mixed"
    with glim.serve(folder, *exact_flags(glim), "-tp", n_ranks) as server:
        assert_scores(glim, server, model, expected, rounds_to_fp8=rounds_to_fp8)
    if rounds_to_fp8:
        with glim.serve(folder, *exact_flags(glim), "--kernels", "portable") as server:
            assert_scores(glim, server, model, expected)


@pytest.mark.heavy
def test_an_mxfp8_mtp_layer_drafts(glim, tmp_path):
    config, tensors, _ = make_upload("tiny-flash", "modelopt-mixed")
    assert tensors["model.language_model.layers.4.mlp.experts.0.up_proj.weight_scale"].dtype == "U8"
    folder = write_model(tmp_path / "upload", "tiny-flash", config, tensors)
    with glim.serve(folder, *SMALL, "--speculative-config", '{"method": "mtp", "adaptive": false}') as server:
        assert_answers(server, "tiny-flash")
        assert server.metric("spec_decode_num_accepted_tokens_total") >= 5


def test_calibrated_scales_and_a_shard_in_a_subfolder_are_accepted(glim, tmp_path):
    config, tensors = json.loads((TINY / MODEL / "config.json").read_text()), read_checkpoint(TINY / MODEL)
    for name in ("self_attn.k_proj.k_scale", "self_attn.v_scale", "mlp.experts.0.w1.input_scale"):
        tensors[f"model.layers.1.{name}"] = as_stored(np.array(0.1, np.float32))
    folder, shard = (
        write_model(tmp_path / "upload", MODEL, config, tensors),
        "model-00002-of-00003.safetensors",
    )
    (folder / "tensors").mkdir()
    (folder / shard).rename(folder / "tensors" / shard)
    (folder / INDEX).write_text((folder / INDEX).read_text().replace(shard, f"tensors/{shard}"))
    with glim.serve(folder, *SMALL) as server:
        assert_answers(server, MODEL, ["chat-sum"])
    assert "3 more are static scales" in server.log


def test_tensors_that_are_not_loaded_may_have_any_format(glim, tmp_path):
    config = json.loads((TINY / "tiny-flash/config.json").read_text())
    tensors = read_checkpoint(TINY / "tiny-flash")
    for name in [name for name in tensors if re.search(r"(layers\.4\.|visual).*up_proj\.weight$", name)]:
        tensors[name] = Stored("I64", (3, 5))
        tensors[name + "_codebook"] = Stored("U8", (7,))
    folder = write_model(tmp_path / "upload", "tiny-flash", config, tensors)
    with glim.serve(folder, *SMALL, "--language-model-only") as server:
        assert_answers(server, "tiny-flash", ["chat-sum"])
    assert "up_proj.weight is I64" in refusal(glim, folder, "--speculative-config.method", "mtp")


@pytest.fixture(scope="module")
def gptq_upload():
    return make_upload(MODEL, "gptq")[:2]


@pytest.mark.parametrize(
    ("settings", "replaced", "cause"),
    [
        ({"desc_act": True}, {}, "desc_act is true"),
        ({"rotation": "hadamard"}, {}, 'rotation is "hadamard"'),
        ({"bits": 3}, {}, "bits is 3"),
        ({"checkpoint_format": "marlin"}, {}, 'checkpoint_format is "marlin"'),
        ({"quant_method": "awq", "version": "gemv"}, {}, 'version is "gemv"'),
        ({"quant_method": "auto-round", "rotation_config": {"block_size": 32}}, {}, "rotations"),
        ({"quant_method": "fp8"}, {}, "is GPTQ or AWQ, but config.json"),
        ({"sym": False}, {}, "only symmetric INT8"),
        ({}, {"g_idx": np.arange(256, dtype=np.int32) % 2}, "g_idx reorders the inputs"),
        ({}, {"qzeros": np.zeros((2, 32), np.int32)}, "holds a zero point of 1, but the config says"),
        ({}, {"qweight": np.zeros((16, 256), np.int32)}, "has 2 bits for each"),
        ({}, {"scales": np.zeros((16, 256), np.float16)}, "a group must be a multiple of 32"),
    ],
)
def test_what_would_give_wrong_weights_is_refused(glim, tmp_path, gptq_upload, settings, replaced, cause):
    config, tensors = gptq_upload
    config = config | {"quantization_config": config["quantization_config"] | settings}
    tensors = tensors | {EXPERT + suffix: as_stored(values) for suffix, values in replaced.items()}
    assert cause in refusal(glim, write_model(tmp_path / "upload", MODEL, config, tensors))
