"""The tiny models as GGUF: in every type, split or whole, in each converter's spelling, and damaged."""

import os
import random
import subprocess
import sys

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from support import TINY
from support.expected import MODELS
from support.float_models import (
    SMALL,
    assert_answers,
    assert_scores,
    exact_flags,
    need_judge,
    plain_logprobs,
    read_floats,
)
from support.gguf_models import GgufModel
from support.gguf_variants import respell_as_ds4

FINE = ["F32", "F16", "BF16", "Q8_0", "Q6_K", "Q5_K", "Q5_1", "Q5_0", "Q4_K", "Q4_0", "IQ4_NL", "IQ4_XS"]
COARSE = ["Q3_K", "Q2_K", "IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S", "IQ1_M", "Q4_1", "MXFP4"]
# ggml takes several seconds to quantise a model to these. tests/weights checks their blocks too.
SLOW_TO_MAKE = ["IQ4_NL", "IQ2_S", "IQ1_S", "IQ1_M"]
DRAFTS = ["--speculative-config", '{"method": "mtp", "num_speculative_tokens": 2, "adaptive": false}']


def in_q8(model):
    return GgufModel(model, lambda _: Type.Q8_0)


def refusal(glim, path, *flags):
    result = glim.run("serve", path, "--device", glim.device, "--port", 0, *flags, timeout=60)
    assert result.returncode == 1
    return result.stderr


def assert_drafts_are_accepted(server):
    (line,) = (x for x in server.http.get("/metrics").text.split("\n") if "accepted_tokens_total{" in x)
    assert float(line.split()[-1]) >= 5


# ---- Types ----


def trials(kinds):
    """With torch, transformers is the reference for each type in both models. Without it, glim in F32 is, in one."""
    return [(kind, model, "transformers") for kind in kinds for model in MODELS] + [
        pytest.param(
            kind, MODELS[i % 2], "glim", marks=[pytest.mark.extended] if kind in SLOW_TO_MAKE else []
        )
        for i, kind in enumerate(kinds)
    ]


@pytest.mark.heavy
@pytest.mark.parametrize(("kind", "model", "judge"), trials(FINE))
def test_a_fine_type_matches_its_dequantised_weights_and_keeps_the_answers(
    glim, tmp_path, kind, model, judge
):
    need_judge(judge)
    made = GgufModel(model, lambda _: Type[kind])
    expected = plain_logprobs(judge, glim, tmp_path / "plain", model, made.dequantised)
    with glim.serve(made.write(tmp_path / "tiny.gguf"), *exact_flags(glim)) as server:
        assert_scores(glim, server, model, expected)
        assert_answers(server, model)


@pytest.mark.heavy
@pytest.mark.parametrize(("kind", "model", "judge"), trials(COARSE))
def test_a_coarse_type_matches_its_dequantised_weights(glim, tmp_path, kind, model, judge):
    """These types' quantisers are slow, so only one matrix of each role has the type."""
    need_judge(judge)
    chosen = ("token_embd", "blk.0.ffn_up", "blk.1.ffn_gate_exps", "blk.2.ffn_down_exps", "blk.1.attn_v_b")
    made = GgufModel(model, lambda name: Type[kind] if name.startswith(chosen) else Type.Q8_0)
    expected = plain_logprobs(judge, glim, tmp_path / "plain", model, made.dequantised)
    with glim.serve(made.write(tmp_path / "tiny.gguf"), *exact_flags(glim)) as server:
        assert_scores(glim, server, model, expected)


@pytest.mark.parametrize("model", MODELS)
def test_each_matrix_may_have_a_type_of_its_own(glim, tmp_path, model):
    choices = random.Random(5)
    made = GgufModel(model, lambda _: Type[choices.choice(["F16", "BF16", "Q8_0", "Q5_1", "Q4_0", "Q6_K"])])
    expected = plain_logprobs("glim", glim, tmp_path / "plain", model, made.dequantised)
    unrounded = plain_logprobs("glim", glim, tmp_path / "unrounded", model, read_floats(model)[1])
    assert np.abs(np.subtract(expected, unrounded)).mean() > 0.01, "the scores must show a change of weights"
    with glim.serve(made.write(tmp_path / "tiny.gguf"), *exact_flags(glim)) as server:
        assert_scores(glim, server, model, expected)


@pytest.mark.parametrize("kind", ["Q8_K", "TQ2_0"])
def test_another_type_is_refused_by_name(glim, tmp_path, kind):
    made, name = in_q8("tiny-dsa"), "blk.1.ffn_up_exps.weight"
    shape = gguf.quant_shape_to_byte_shape((8, 256, 256), Type[kind])
    made.tensors[name] = np.zeros(shape, np.uint8), Type[kind]
    assert f"tensor {name} is {kind}," in refusal(glim, made.write(tmp_path / "tiny.gguf"))


# ---- Files and spellings ----


def convert_with_llama_cpp(model, path):
    """Its converter knows tokenizers by a digest, and not the tiny one, which splits text as GLM's does."""
    source = os.environ.get("GLIM_LLAMA_CPP") or pytest.skip("GLIM_LLAMA_CPP must name llama.cpp's source")
    script = (
        "import convert_hf_to_gguf, conversion.base as base;"
        "base.TextModel.get_vocab_base_pre = lambda *_: 'glm4';"
        "convert_hf_to_gguf.main()"
    )
    command = [sys.executable, "-c", script, TINY / model, "--outtype", "f32", "--outfile", path]
    subprocess.run(command, cwd=source, check=True)
    return path


@pytest.mark.parametrize("model", MODELS)
def test_llama_cpp_writes_what_these_tests_do(glim, tmp_path, model):
    path, ours = convert_with_llama_cpp(model, tmp_path / "tiny.gguf"), GgufModel(model)
    theirs = gguf.GGUFReader(path)
    assert {t.name for t in theirs.tensors} == ours.tensors.keys()
    for t in theirs.tensors:
        np.testing.assert_allclose(t.data.squeeze(), ours.tensors[t.name][0].squeeze(), 1e-6, err_msg=t.name)
    for key, value in ours.metadata().items():
        assert theirs.fields[key].contents() == pytest.approx(value), key
    expected = plain_logprobs("transformers", glim, tmp_path / "plain", model, ours.dequantised)
    with glim.serve(path, *exact_flags(glim), *DRAFTS) as server:
        assert_scores(glim, server, model, expected)
        assert_answers(server, model)
        assert_drafts_are_accepted(server)


def test_a_split_model_opens_by_any_part_or_by_its_folder(glim, tmp_path):
    in_q8("tiny-flash").write(tmp_path / "tiny.gguf", split_max_tensors=60, small_first_shard=True)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) > 2
    for path in (parts[0], parts[-1], tmp_path):
        with glim.serve(path, *SMALL) as server:
            assert_answers(server, "tiny-flash", ["chat-sum"])


def test_the_mtp_layer_may_be_absent_or_in_its_own_file(glim, tmp_path):
    made = in_q8("tiny-flash")
    path = made.write(tmp_path / "tiny.gguf", r"(?!blk\.4\.)")
    lookup = '{"method": "ngram", "prompt_lookup_min": 1, "adaptive": false}'
    with glim.serve(path, *SMALL, "--speculative-config", lookup) as server:
        assert_answers(server, "tiny-flash", ["chat-sum"])
        assert server.metric("spec_decode_num_draft_tokens_total") > 0
    assert "MTP" in refusal(glim, path, *DRAFTS)
    made.write(tmp_path / "mtp-tiny.gguf", r"blk\.4\.|token_embd|output")
    with glim.serve(path, *SMALL, *DRAFTS) as server:
        assert_answers(server, "tiny-flash")
        assert_drafts_are_accepted(server)


@pytest.mark.parametrize(
    ("model", "flags", "chosen"),
    [
        ("tiny-UD-Q2_K_XL", [], "mtp-tiny-Q4_0"),
        ("tiny-Q6_K", [], "mtp-tiny-Q4_0"),
        ("tiny-BF16", [], "mtp-tiny-Q8_0"),
        ("tiny-Q4_K_M", ["--speculative-config.model", "mtp-tiny-Q8_0.gguf"], "mtp-tiny-Q8_0"),
    ],
)
def test_of_several_mtp_files_the_named_one_is_taken_or_the_closest_in_bits(
    glim, tmp_path, model, flags, chosen
):
    made = in_q8("tiny-dsa")
    path = made.write(tmp_path / f"{model}.gguf", r"(?!blk\.3\.)")
    for name in ("mtp-tiny-Q4_0", "mtp-tiny-Q8_0", "mtp-another-Q2_K"):
        (tmp_path / f"{name}.gguf").touch()
    made.write(tmp_path / f"{chosen}.gguf", r"blk\.3\.")
    result = glim.run("plan", path, "--host-memory", 8, "--speculative-config.method", "mtp", *flags)
    assert result.returncode == 0, result.stderr


def test_an_unknown_type_is_refused_only_where_it_is_loaded(glim, tmp_path):
    path, name = in_q8("tiny-dsa").write(tmp_path / "tiny.gguf"), "blk.3.ffn_up_exps.weight"
    [field] = [t.field for t in gguf.GGUFReader(path, "r+").tensors if t.name == name]
    field.parts[4][0] = 153  # one of ik_llama.cpp's types
    assert glim.run("plan", path, "--host-memory", 8).returncode == 0
    assert f"tensor {name} is of a type that llama.cpp itself lacks" in refusal(glim, path, *DRAFTS)


def test_ds4s_spelling_of_flash_is_read(glim, tmp_path):
    made = in_q8("tiny-flash")
    expected = plain_logprobs("glim", glim, tmp_path / "plain", "tiny-flash", made.dequantised)
    respell_as_ds4(made)
    with glim.serve(made.write(tmp_path / "tiny.gguf"), *exact_flags(glim), *DRAFTS) as server:
        assert_scores(glim, server, "tiny-flash", expected)


def test_the_first_converters_spelling_of_flash_is_read(glim, tmp_path):
    made = in_q8("tiny-flash")
    expected = plain_logprobs("glim", glim, tmp_path / "plain", "tiny-flash", made.dequantised)
    made.architecture, keys = "glm5next", made.model_keys
    keys["attention.indexer.block_size"] = keys.pop("attention.indexer.kpool")
    keys["ssm.state_size"] = keys.pop("kda.head_dim")
    del keys["kda.gate_lower_bound"], keys["attention.indexer.types"]
    for name in [name for name in made.tensors if ".hc_" in name or "compressor" in name]:
        older = name.removesuffix(".weight").replace("indexer_compressor_", "indexer.kpool_")
        made.tensors[older] = made.tensors.pop(name)
    with glim.serve(made.write(tmp_path / "tiny.gguf"), *exact_flags(glim)) as server:
        assert_scores(glim, server, "tiny-flash", expected)


def test_a_shared_layer_leaves_an_indexer_of_its_own_unused(glim, tmp_path):
    made = in_q8("tiny-dsa")
    for name in [name for name in made.tensors if name.startswith("blk.1.indexer")]:
        blocks, kind = made.tensors[name]
        made.tensors[name.replace("blk.1", "blk.2")] = np.zeros_like(blocks), kind
    with glim.serve(made.write(tmp_path / "tiny.gguf"), "--max-num-seqs", 2) as server:
        assert_answers(server, "tiny-dsa", ["needle-40"])


# ---- Faults ----


def test_a_missing_or_short_part_is_named(glim, tmp_path):
    first = in_q8("tiny-dsa").write(tmp_path / "tiny.gguf", split_max_tensors=30)
    second = sorted(tmp_path.iterdir())[1]
    os.truncate(second, second.stat().st_size - 100)
    assert second.name in refusal(glim, first)
    second.unlink()
    assert second.name in refusal(glim, first)


def test_several_models_in_a_folder_are_listed(glim, tmp_path):
    for name in ("a-Q8_0.gguf", "a-Q4_K_M.gguf", "mmproj-a.gguf"):
        (tmp_path / name).touch()
    assert "name one: a-Q4_K_M.gguf, a-Q8_0.gguf\n" in refusal(glim, tmp_path)


def test_a_missing_key_or_tensor_and_another_architecture_are_named(glim, tmp_path):
    made, path = in_q8("tiny-dsa"), tmp_path / "tiny.gguf"
    assert "missing tensor blk.2.ffn_norm.weight" in refusal(glim, made.write(path, r"(?!blk.2.ffn_norm)"))
    del made.model_keys["attention.indexer.top_k"]
    assert "glm-dsa.attention.indexer.top_k" in refusal(glim, made.write(path))
    made.architecture = "gemma3"
    assert 'unknown architecture "gemma3"' in refusal(glim, made.write(path))


def test_a_damaged_header_is_refused_with_its_files_name(glim, tmp_path):
    """A tensor is left out, so that harmless damage ends in a refusal too."""
    path = in_q8("tiny-flash").write(tmp_path / "tiny.gguf", r"(?!output_norm)")
    content, reader, choices = path.read_bytes(), gguf.GGUFReader(path), random.Random(11)
    starts = [field.offset for field in (*reader.fields.values(), *(t.field for t in reader.tensors))]
    for _ in range(60):
        damaged = bytearray(content)
        damaged[choices.choice(starts) + choices.randrange(64)] = choices.choice([0, 1, 127, 255])
        path.write_bytes(damaged if choices.random() < 0.9 else damaged[: choices.choice(starts)])
        assert path.name in refusal(glim, path)
