"""DFlash, DFlash2 and DSpark over HTTP: the same answers as without them, and the same drafts wherever their
context's keys and values came from."""

import json
import re
import shutil
import struct
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from support import TINY
from support.checkpoints import Stored, fine_tuned, read_checkpoint, write_checkpoint, write_shard
from support.draft_models import DFLASH2, DSPARK, DraftModel, write_torch_vector
from support.emulated import emulated
from support.expected import all_cases
from support.handovers import PREFILL, assert_fails, redeem, ticket_for
from support.layouts import deployed, transfer_flags, wait_until
from support.model_configs import dense
from support.random_model import random_prompt, write_random_model
from support.tools import user

FLASH, DSA, TRAINED = TINY / "tiny-flash", TINY / "tiny-dsa", TINY / "tiny-flash-dflash"
SIZES = ["--max-model-len", 34 * 64, "--max-num-seqs", 4, "--max-num-batched-tokens", 256]
HEADS = (4, 2, 64)  # which a GPU's kernels take
RANDOM = {
    "dflash": DraftModel("dflash", (0, 3), heads=HEADS, draft_vocab_size=320),
    "dflash2": DraftModel("dflash2", (1, 2), DFLASH2, heads=HEADS, has_mask_file=True),
    "dspark": DraftModel(
        "dspark", (1, 3), DSPARK, heads=HEADS, samples_from_anchor=True, has_own_tables=True
    ),
}
COUNT = {"messages": user("Count to 99"), "temperature": 0}
# At this temperature the noise, which a draft shares with its token, decides much, so some random drafts pass.
HOT = {
    "messages": user("Tell me a story."),
    "temperature": 6,
    "seed": 5,
    "max_tokens": 70,
    "ignore_eos": True,
}


def config_of(model):
    return json.loads((model / "config.json").read_text())


def drafting(folder, **keys):
    return ["--speculative-config", json.dumps({"model": str(folder), "adaptive": False} | keys)]


def exactly(glim):
    return ["--dtype", "float32"] if glim.device == "cpu" else []


def counters(server):
    pattern = r'^vllm:spec_decode_num_(\w+)_total\{.*?(?:position="(\d+)")?\} (\d+)$'
    return {name + at: int(n) for name, at, n in re.findall(pattern, server.http.get("/metrics").text, re.M)}


def answer(server, request):
    reply = server.post("/v1/chat/completions", **{"max_tokens": 400} | request, return_token_ids=True)
    return reply["choices"][0]["token_ids"]


def answer_and_drafts(server, request, front=None):
    """The answer, and by how much it raised each counter of drafts."""
    before = counters(server)
    ids = answer(front or server, request)
    return ids, {name: value - before[name] for name, value in counters(server).items()}


def first_draft_rate(counts):
    return counts["accepted_tokens_per_pos0"] / counts["drafts"]


def edited(folder, to, **changes):
    shutil.copytree(folder, to)
    (to / "config.json").write_text(json.dumps(config_of(folder) | changes))
    return to


@pytest.fixture(scope="module")
def trained(glim):
    with glim.serve(FLASH, *SIZES, *exactly(glim), *drafting(TRAINED, method="dflash")) as running:
        yield running


@pytest.fixture(scope="module")
def counted(trained):
    return answer_and_drafts(trained, COUNT)


@pytest.fixture(scope="module")
def random_models(tmp_path_factory):
    root = tmp_path_factory.mktemp("drafts")
    return {
        (name, target): draft.write(root / f"{name}-{target.name}", config_of(target))
        for name, draft in RANDOM.items()
        for target in (FLASH, DSA)
    }


# ---- The trained draft model ----


def test_most_first_drafts_are_accepted(counted, server):
    ids, counts = counted
    print(
        f"\n{first_draft_rate(counts):.1%} of first drafts; {len(ids) / counts['drafts']:.2f} tokens a step"
    )
    assert ids == answer(server, COUNT)
    assert first_draft_rate(counts) >= 0.8


@pytest.mark.heavy
def test_the_wrong_layers_cost_the_drafts_but_not_the_answer(glim, counted, tmp_path):
    earlier = [layer - 1 for layer in config_of(TRAINED)["aux_hidden_state_layer_ids"]]
    faulty = edited(TRAINED, tmp_path / "faulty", aux_hidden_state_layer_ids=earlier)
    with glim.serve(FLASH, *SIZES, *exactly(glim), *drafting(faulty)) as server:
        ids, counts = answer_and_drafts(server, COUNT)
    print(f"\n{first_draft_rate(counts):.1%} of first drafts")
    assert ids == counted[0]
    assert first_draft_rate(counts) < 0.8


# ---- Answers ----


def check_answers(glim, target, folder, names):
    cases = [case for name, case in all_cases(target.name).items() if names is None or name in names]

    def greedy(case):
        route = "/v1/chat/completions" if "messages" in case["request"] else "/v1/completions"
        request = case["request"] | {
            "temperature": 0,
            "max_tokens": len(case["output_ids"]) + 8,
            "return_token_ids": True,
        }
        return server.post(route, **request)["choices"][0]["token_ids"]

    with glim.serve(target, *SIZES, *exactly(glim)) as plain:
        expected = answer(plain, HOT)
    with (
        glim.serve(target, *SIZES, *exactly(glim), *drafting(folder)) as server,
        ThreadPoolExecutor(4) as pool,
    ):
        assert list(pool.map(greedy, cases)) == [case["output_ids"] for case in cases]
        ids, counts = answer_and_drafts(server, HOT)
    assert counts["accepted_tokens"] < counts["draft_tokens"]
    if glim.device == "cpu":  # elsewhere rounding may change a draw
        assert ids == expected


@pytest.mark.parametrize(("name", "target"), [("dflash", FLASH), ("dflash2", DSA), ("dspark", FLASH)])
def test_short_answers_are_those_of_plain_decoding(glim, random_models, name, target):
    check_answers(
        glim, target, random_models[name, target], ["france", "chat-sum", "needle-8", "picture-red"]
    )


@pytest.mark.extended
@pytest.mark.parametrize("target", [FLASH, DSA], ids=lambda path: path.name)
@pytest.mark.parametrize("name", RANDOM)
def test_every_answer_is_that_of_plain_decoding(glim, random_models, name, target):
    check_answers(glim, target, random_models[name, target], None)


# ---- The draft model's cache. A fault here changes no answer, so these compare the drafts that were accepted. ----

LONG = HOT | {"messages": user("The old fox ran to the river. " * 20 + "Tell me a story."), "temperature": 4}


# With prefix caching, Flash's verify steps stop at the end of a page on servers that will cache it, and not on others.
UNCACHED = [*SIZES, "--dtype", "float32", "--no-enable-prefix-caching"]


def trained_as(variant, folder):
    """The trained model, with a variant's extra tensors at random values, which cost it some of its drafts. A wholly
    random DFlash2 model would not do, since its few candidates hardly ever hold the right token."""
    settings = RANDOM[variant].settings
    shape = DraftModel(variant, (2, 3), settings, ("full_attention",))
    tensors = read_checkpoint(shape.write(folder, config_of(FLASH))) | read_checkpoint(TRAINED)
    kernel = np.tile(np.float32([0.8, 0.5, -0.5])[:, None], (2, 1, 256))
    tensors |= {
        name: Stored("F32", kernel.shape, kernel.tobytes()) for name in tensors if "base_kernel" in name
    }
    return write_checkpoint(
        folder, config_of(TRAINED) | settings | {"speculators_model_type": variant}, tensors, 1
    )


@pytest.fixture(scope="module")
def of_one_rank(glim, random_models, tmp_path_factory):
    """Gives a variant's flags, a request, and what one rank makes of that."""
    if glim.device != "cpu":
        pytest.skip("rounding changes a random model's drafts")

    @cache
    def run(name):
        folder, request = random_models[name, FLASH], LONG
        if name == "dflash2":
            folder, request = (
                trained_as(name, tmp_path_factory.mktemp(name)),
                COUNT | {"max_tokens": 80},
            )
        flags = [*UNCACHED, *drafting(folder)]
        with glim.serve(FLASH, *flags) as server:
            ids, counts = answer_and_drafts(server, request)
        assert 10 < counts["accepted_tokens"] < counts["draft_tokens"] - 10
        return flags, request, (ids, counts)

    return run


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("dflash2", "tp2-pp2"),
        ("dspark", "tp4>tp1"),
        *(
            pytest.param(name, layout, marks=pytest.mark.extended)
            for name, layout in [
                ("dflash", "tp2"),
                ("dspark", "pp3"),
                ("dflash", "tp2-dp2-ep"),
                ("dspark", "tp2-dcp2"),
                ("dflash", "pp2>tp2"),
                ("dflash2", "hosts:tp2"),
            ]
        ),
    ],
)
def test_a_layout_makes_the_drafts_of_one_rank(glim, of_one_rank, name, layout):
    flags, request, expected = of_one_rank(name)
    with deployed(glim, FLASH, layout, flags) as (front, servers):
        assert answer_and_drafts(servers[-1], request, front) == expected


@pytest.mark.heavy
def test_ranks_that_each_mix_some_of_a_prompt_make_the_drafts_of_one_rank(glim, of_one_rank):
    """The prompt is one step of over 256 tokens, so each rank saves the hidden states of only its own."""
    flags = [*of_one_rank("dspark")[0], "--max-num-batched-tokens", 512]
    request = LONG | {"messages": user("The old fox ran to the river. " * 34 + "Tell me a story.")}
    results = []
    for layout in ("tp1", "tp2-pp2"):
        with deployed(glim, FLASH, layout, flags) as (server, _):
            results.append(answer_and_drafts(server, request))
            assert 256 < server.metric("prompt_tokens_total") <= 512
    assert results[1] == results[0]


@pytest.mark.extended
def test_ranks_that_each_sample_some_of_a_batch_make_the_drafts_of_one_rank(glim, of_one_rank):
    flags, request, (ids, counts) = of_one_rank("dflash2")
    with deployed(glim, FLASH, "tp2", [*flags, "--max-num-seqs", 20]) as (server, _):
        reply = server.post("/v1/chat/completions", **request, n=20, return_token_ids=True)
        assert [choice["token_ids"] for choice in reply["choices"]] == [ids] * 20
        assert counters(server) == {name: 20 * count for name, count in counts.items()}


def disk_tier(folder):
    extra = {
        "spec_name": "TieringOffloadingSpec",
        "cpu_bytes_to_use": 32 << 20,
        "secondary_tiers": [{"type": "fs", "root_dir": str(folder), "max_bytes": 64 << 20}],
    }
    config = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both", "kv_connector_extra_config": extra}
    return ["--kv-transfer-config", json.dumps(config)]


@pytest.mark.heavy
def test_cached_prefixes_bring_the_draft_models_cache(glim, random_models, tmp_path):
    folder = random_models["dspark", DSA]
    flags = [*SIZES, "--device", "cpu", "--dtype", "float32", *disk_tier(tmp_path)]
    with glim.serve(DSA, *flags, *drafting(folder)) as server:
        cold = answer_and_drafts(server, LONG)
        assert cold[1]["accepted_tokens"] > 10
        assert answer_and_drafts(server, LONG) == cold
        assert server.metric("prefix_cache_hits_total") >= 128
        index = tmp_path / "glim-kv-cache/rank0-pages.index"
        wait_until(lambda: index.stat().st_size > 0)
    with glim.serve(DSA, *flags, *drafting(folder)) as server:
        assert answer_and_drafts(server, LONG) == cold
        assert server.metric("prefix_cache_disk_hits_total") > 0
    with glim.serve(DSA, *flags, *drafting(fine_tuned(folder, tmp_path / "tuned", "fc.weight"))) as server:
        answer(server, LONG | {"max_tokens": 1})
        assert server.metric("prefix_cache_disk_hits_total") == 0


@pytest.mark.heavy
def test_a_handover_needs_the_same_draft_model(glim, tmp_path):
    tuned = fine_tuned(TRAINED, tmp_path / "tuned", "k_proj.weight")
    with (
        glim.serve(FLASH, *SIZES, *drafting(TRAINED), *transfer_flags("kv_producer")) as prefill,
        glim.serve(FLASH, *SIZES, *drafting(tuned), *transfer_flags("kv_consumer")) as decode,
    ):
        assert_fails(redeem(decode, ticket_for(prefill)), "need the same weights")


@pytest.mark.heavy
def test_a_handover_keeps_apart_the_heads_of_a_dense_target_and_of_its_draft_model(glim, tmp_path):
    """Both cache keys and values, but the target's four heads are split, and the draft model's one is copied."""
    config = dense("Llama", {"hidden_size": 64, "num_attention_heads": 4})
    target = write_random_model(tmp_path / "target", config)
    draft = DraftModel("dflash", (1, 2), heads=(2, 1, 16)).write(tmp_path / "draft", config)
    flags = [*UNCACHED, "--device", "cpu", "--skip-tokenizer-init", *drafting(draft)]
    request = {"prompt": random_prompt(config, 70), "temperature": 6, "seed": 1, "logprobs": 0}
    with (
        glim.serve(target, *flags, *transfer_flags("kv_producer")) as prefill,
        glim.serve(target, *flags, "-tp", 2, *transfer_flags("kv_consumer")) as decode,
    ):
        ticket = prefill.post("/v1/completions", **request | PREFILL)["kv_transfer_params"]
        replies = [
            decode.post("/v1/completions", **request, kv_transfer_params=ticket),
            prefill.post("/v1/completions", **request),
        ]
        assert counters(decode) == counters(prefill)
    fetched, local = (reply["choices"][0]["logprobs"]["token_logprobs"] for reply in replies)
    assert fetched == pytest.approx(local, abs=0.001)


# ---- On the emulator, with graphs ----


@pytest.mark.extended
@pytest.mark.parametrize("vendor", ["nvidia", "amd"])
@pytest.mark.parametrize("name", ["dflash2", "dspark"])
def test_an_emulated_gpu_drafts_as_the_cpu_does(glim, tmp_path, name, vendor):
    flags = ["--max-model-len", 128, "--max-num-seqs", 1, "--max-num-batched-tokens", 32]
    flags += ["--language-model-only", *drafting(trained_as(name, tmp_path))]
    request = COUNT | {"max_tokens": 30}
    with glim.serve(FLASH, *flags, "--device", "cpu") as server:
        expected_ids, expected = answer_and_drafts(server, request)
    with emulated(glim, vendor).serve(FLASH, *flags, "--kernels", "portable") as server:
        ids, counts = answer_and_drafts(server, request)
        assert "captured graphs" in server.log
    assert ids == expected_ids
    assert expected["accepted_tokens"] > 10
    assert abs(counts["accepted_tokens"] - expected["accepted_tokens"]) <= 1  # rounding may change a draft


# ---- Start-up ----


def refusal(glim, target, folder, *flags, **keys):
    result = glim.run(
        "serve", target, "--device", "cpu", "--port", 0, *SIZES, *flags, *drafting(folder, **keys)
    )
    assert result.returncode == 1
    return result.stderr


def test_a_draft_model_of_another_target_is_refused(glim, tmp_path):
    assert "its verifier is a Glm5NextForConditionalGeneration, but the target is a GlmMoeDsa" in refusal(
        glim, DSA, TRAINED
    )
    decoder = config_of(TRAINED)["transformer_layer_config"]
    mismatches = {
        "its hidden_size is 4096, but the target's hidden size is 256": {
            "transformer_layer_config": decoder | {"hidden_size": 4096}
        },
        "its vocab_size is 1024, but the target's vocabulary size is 960": {
            "transformer_layer_config": decoder | {"vocab_size": 1024}
        },
        "its num_target_layers is 45, but the target's number of layers is 4": {"num_target_layers": 45},
        "it reads the output of layer 4, but the target's layers are 0 to 3": {
            "aux_hidden_state_layer_ids": [2, 5]
        },
    }
    for i, (cause, changes) in enumerate(mismatches.items()):
        assert f"it was made for another target: {cause}" in refusal(
            glim, FLASH, edited(TRAINED, tmp_path / str(i), **changes)
        )


def test_what_glim_cannot_run_is_refused_by_name(glim, tmp_path):
    assert "is DFlash, so the method must be dflash" in refusal(glim, FLASH, TRAINED, method="dspark")
    assert 'the architecture is "GlmMoeDsaForCausalLM"' in refusal(glim, FLASH, DSA)
    assert "neither a folder nor a Hub id" in refusal(glim, FLASH, tmp_path / "absent")
    assert "the draft model: --tensor-parallel-size 4 does not divide" in refusal(
        glim, FLASH, TRAINED, "-tp", 4
    )
    problems = {
        '"eagle3", but glim runs only': {"speculators_model_type": "eagle3"},
        'markov_head_type is "rnn"': {"markov_head_type": "rnn"},
        "logit_scale": {"logit_scale": 2},
        "mask_token_id": {"mask_token_id": 960},
        "must be in rising order": {"aux_hidden_state_layer_ids": [3, 2]},
        "tensor fc.weight has shape [256, 512], but config.json implies [256, 256]": {
            "aux_hidden_state_layer_ids": [2]
        },
        "missing tensor lm_head.weight": {"draft_vocab_size": 100},
        "num_speculative_tokens is needed": {"block_size": None},
    }
    for i, (cause, changes) in enumerate(problems.items()):
        assert cause in refusal(glim, FLASH, edited(TRAINED, tmp_path / str(i), **changes))


def test_damaged_tables_are_refused(glim, tmp_path):
    folder = replace(RANDOM["dflash"], has_mask_file=True).write(tmp_path / "draft", config_of(FLASH))
    mask = folder / "mask_embedding.pt"
    for cause, arguments in {
        "its tensor has 100 values, but must have 256": [bytes(200)],
        "must be bfloat16, float16 or float32": [bytes(512), "ShortStorage"],
        "it holds 2 tensors": [bytes(512), "HalfStorage", 2],
    }.items():
        write_torch_vector(mask, *arguments)
        assert cause in refusal(glim, FLASH, folder)
    mask.write_bytes(mask.read_bytes()[:300])
    assert "mask_embedding.pt cannot be opened" in refusal(glim, FLASH, folder)
    mask.unlink()

    beyond = Stored("I64", (320,), struct.pack("<320q", *[0] * 319, 641))
    write_shard(folder / "model.safetensors", read_checkpoint(folder) | {"d2t": beyond})
    assert "d2t[319] is 641, which leads outside" in refusal(glim, FLASH, folder)
