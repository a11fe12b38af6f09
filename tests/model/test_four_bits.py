"""The tiny models in NVFP4 and INT4, and converted to FP8 as they load."""

import re

import numpy as np
import pytest

from support.float_models import (
    SMALL,
    as_stored,
    assert_answers,
    assert_scores,
    exact_flags,
    need_judge,
    plain_logprobs,
    read_floats,
    scored_ids,
    served_logprobs,
    write_model,
)
from support.four_bits import SCHEMES, by_formula, quantised
from support.quantisers import four_bits

MAKERS = {"glim": by_formula, "transformers": four_bits}


@pytest.mark.parametrize("judge", MAKERS)
@pytest.mark.parametrize("model", [pytest.param("tiny-flash", marks=pytest.mark.heavy), "tiny-dsa"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_scheme_matches_its_dequantised_weights_and_keeps_the_answers(glim, tmp_path, scheme, model, judge):
    """Guards against one global scale for gate and up, and an unquantised layer taken for a quantised one."""
    need_judge(judge)
    config, tensors, arrays = quantised(model, scheme, MAKERS[judge])
    for name in (name for name in tensors if re.search(r"gate_proj.weight_(scale_2|global_scale)", name)):
        assert tensors[name] != tensors[name.replace("gate_proj", "up_proj")]
    expected = plain_logprobs(judge, glim, tmp_path / "plain", model, arrays)
    with glim.serve(write_model(tmp_path / "small", model, config, tensors), *exact_flags(glim)) as server:
        assert_scores(glim, server, model, expected)
        assert_answers(server, model)


@pytest.mark.heavy
@pytest.mark.parametrize(("n_absent", "misses"), [(8, "gpu"), (5, "cpu"), (5, "auto")])
def test_experts_in_host_memory_keep_their_own_scales(glim, tmp_path, n_absent, misses):
    config, tensors, arrays = quantised("tiny-flash", "nvfp4")
    expected = plain_logprobs("glim", glim, tmp_path / "plain", "tiny-flash", arrays)
    flags = [*exact_flags(glim), "--host-experts", n_absent, "--missed-experts", misses]
    with glim.serve(write_model(tmp_path / "small", "tiny-flash", config, tensors), *flags) as server:
        assert_answers(server, "tiny-flash")
        assert (server.metric("expert_swaps_total") > 0) == (n_absent < 8)
        assert_scores(glim, server, "tiny-flash", expected)


@pytest.mark.parametrize(
    ("scheme", "suffix"),
    [("modelopt", "weight_scale_2"), ("nvfp4", "weight_global_scale"), ("int4-128", "weight_scale")],
)
def test_a_missing_scale_is_named(glim, tmp_path, scheme, suffix):
    config, tensors, _ = quantised("tiny-dsa", scheme)
    name = f"model.layers.1.mlp.experts.5.up_proj.{suffix}"
    del tensors[name]
    result = glim.run("serve", write_model(tmp_path / "small", "tiny-dsa", config, tensors), "--port", 0)
    assert f"missing tensor {name}\n" in result.stderr


def test_the_names_of_transformers_modules_are_read(glim, tmp_path):
    config, arrays = read_floats("tiny-flash")
    expected = plain_logprobs("glim", glim, tmp_path / "plain", "tiny-flash", arrays)
    for p in [name.removesuffix("q_conv1d.weight") for name in arrays if "q_conv1d" in name]:
        arrays[p + "conv1d.weight"] = np.concatenate([arrays.pop(f"{p}{x}_conv1d.weight") for x in "qkv"])
    for p in [name.removesuffix("0.up_proj.weight") for name in arrays if "experts.0.up_proj" in name]:
        gate, up, down = (
            np.stack([arrays.pop(f"{p}{e}.{x}_proj.weight") for e in range(8)])
            for x in ("gate", "up", "down")
        )
        arrays |= {p + "gate_up_proj": np.concatenate([gate, up], 1), p + "down_proj": down}
    tensors = {}
    for name, x in arrays.items():
        module = re.sub(r"(f_[ab]_proj|dt_bias|A_log)", r"forget_gate.\1", name)
        tensors[re.sub(r"hc_(attn|ffn)_", r"\1_hc.", module)] = as_stored(x)
    with glim.serve(
        write_model(tmp_path / "saved", "tiny-flash", config, tensors), *exact_flags(glim)
    ) as server:
        assert_scores(glim, server, "tiny-flash", expected)


@pytest.mark.parametrize("model", [pytest.param("tiny-flash", marks=pytest.mark.heavy), "tiny-dsa"])
def test_converting_to_fp8_saves_memory_and_keeps_the_answers(glim, tmp_path, model):
    config, arrays = read_floats(model)
    folder = write_model(tmp_path / "wide", model, config, {n: as_stored(x) for n, x in arrays.items()})
    scores, sizes = [], []
    # Hopper's kernels round the inputs of FP8 weights, which would hide whether the codes came back.
    kernels = ["--kernels", "portable"] if (glim.device, model) == ("cuda", "tiny-dsa") else []
    for flags in ([], ["--quantization", "fp8"]):
        with glim.serve(folder, *SMALL, *kernels, *flags) as server:
            assert_answers(server, model)
            scores.append(served_logprobs(server, scored_ids(model)))
            sizes.append(float(re.search(r"weights +([\d.]+) MB", server.log)[1]))
    error = np.abs(np.subtract(*scores)).mean()
    print(f"mean error {error:.3f}; {sizes[0]} MB become {sizes[1]}")
    # A GPU holds the unconverted F32 matrices as BF16, in half the memory.
    assert sizes[1] < (0.4 if glim.device == "cpu" else 0.8) * sizes[0]
    # tiny-dsa was stored in FP8 throughout, so converting it must give its codes back.
    assert error < {"tiny-flash": 0.15, "tiny-dsa": 0.01}[model]
