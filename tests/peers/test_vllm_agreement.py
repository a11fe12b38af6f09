"""glim's log-probabilities and MTP drafts against vLLM's, on random checkpoints. Pass `-s` to see the differences.

Every token uses every expert, so rounding cannot change the routing and hide a fault. With `--device cuda` the
models have the released widths. On the CPU they are narrow and a second glim, in float32, stands in for vLLM, which
tries the test itself. The peer's answers are compared with glim's on the same files, which must agree, and with
glim's on files with a planted fault, which must not.
"""

import gc
import random
import re
import shutil
import statistics
from dataclasses import dataclass, replace
from importlib.util import find_spec

import pytest

from peers.logprobs import complete, generate, mean_difference, score
from peers.servers import VLLM_COMMAND, Program
from support.bench_models import DSA_WIDE, FLASH_WIDE, sampler_for, with_two_answers, write_weights
from support.model_configs import text_config
from support.random_model import random_prompt

EVERY_EXPERT = {"n_routed_experts": 8, "vocab_size": 4096, "eos_token_id": [1], "pad_token_id": 1}
# Four layers have both of Flash's mixers, and both a full and a shared indexer of GLM-5.3.
MODELS = {
    "flash": replace(FLASH_WIDE, n_layers=4, changes=EVERY_EXPERT),
    "dsa": replace(DSA_WIDE, n_layers=4, changes=EVERY_EXPERT),
}
FLAGS = ["--max-model-len", 8192, "--max-num-seqs", 4, "--max-num-batched-tokens", 4096]
FLAGS += ["--no-enable-prefix-caching"]
N_DRAFTS, ANSWERS = 3, (5, 6)
# A draft here is the sign of a projection of the MTP layer's output. A relative error of e in that output flips
# it with a chance of e / pi, so this allows for an error of a quarter. Unrelated drafts differ half of the time.
MAX_DIFFERENT_DRAFTS = 0.08

pytestmark = pytest.mark.extended


@dataclass(frozen=True)
class Sizes:
    n_prompt: int
    n_generated: int
    n_probes: int


@pytest.fixture
def sizes(glim):
    return Sizes(4355, 256, 400) if glim.device == "cuda" else Sizes(200, 128, 150)


@pytest.fixture(params=MODELS)
def model(glim, request):
    return MODELS[request.param] if glim.device == "cuda" else MODELS[request.param].toy()


@pytest.fixture
def programs(glim):
    """glim and its peer."""
    if glim.device == "cpu":
        flags = ["--device", "cpu"]
        return Program(glim.command, True, flags), Program(glim.command, True, [*flags, "--dtype", "float32"])
    if not find_spec("vllm"):
        pytest.skip("vLLM is not installed")
    # Both servers check that this share of the card is free, although the cache's size is given.
    memory = ["--kv-cache-memory-bytes", str(512 << 20), "--gpu-memory-utilization", "0.12"]
    ours = Program(glim.command, True, [*memory, "--device", "cuda", "--kv-offloading-size", "0"])
    return ours, Program(VLLM_COMMAND, False, memory)


@pytest.fixture
def folders(tmp_path):
    """For a checkpoint and its faulty copy, which take gigabytes and so do not outlive the test."""
    yield tmp_path / "models/sound", tmp_path / "models/faulty"
    shutil.rmtree(tmp_path / "models", ignore_errors=True)


def served(program, folder, n_drafts=0):
    return program.serve(folder, program.arguments(FLAGS, n_drafts), folder / "server.log")


def with_wrong_tensors(sample, pattern):
    """Plants a fault: the tensors whose names match get other random values."""
    return lambda t: sample(replace(t, name=t.name + "?") if re.search(pattern, t.name) else t)


# ---- Log-probabilities ----


def rounding_errors(folder, device, ids):
    """For each token after the first, how far BF16 with FP8 activations moves transformers from FP32."""
    import torch

    from support.reference import Reference

    reference, targets = Reference(folder, device), torch.tensor(ids[1:])[:, None]
    exact, rounded = reference.logprobs(ids[:-1]), reference.logprobs(ids[:-1], torch.bfloat16, len(ids))
    errors = (exact - rounded).gather(1, targets).abs().flatten().tolist()
    del reference
    gc.collect()
    torch.cuda.empty_cache()
    return errors


def test_log_probabilities_agree_within_rounding(glim, programs, model, sizes, folders):
    pytest.importorskip("torch", reason="measuring the size of rounding errors needs torch")
    (ours, peer), (sound, faulty), config = programs, folders, model.config()
    write_weights(sound, config, sampler_for(glim.device))
    write_weights(
        faulty, config, with_wrong_tensors(sampler_for(glim.device), r"experts\.[01]\.down_proj\.weight$")
    )
    prompt = random_prompt(config, sizes.n_prompt)
    n_dense, n_scored = text_config(config)["index_topk"], len(prompt) - 1

    generated = {}
    for folder in folders:
        with served(ours, folder) as server:
            generated[folder] = generate(server, prompt, sizes.n_generated)
    with served(peer, sound) as server:
        peer_ids, peer_decode = generate(server, prompt, sizes.n_generated)
        peer_prefill = {folder: score(server, ids) for folder, (ids, _) in generated.items()}
    differences = {}
    for folder in folders:
        with served(ours, folder) as server:
            prefill, theirs = score(server, peer_ids), peer_prefill[folder]
        differences[folder] = {
            "dense prefill": mean_difference(prefill[:n_dense], theirs[:n_dense]),
            "sparse prefill": mean_difference(prefill[n_dense:n_scored], theirs[n_dense:n_scored]),
            "glim's decode": mean_difference(generated[folder][1], theirs[n_scored:]),
            "the peer's decode": mean_difference(prefill[n_scored:], peer_decode),
        }

    # Two servers that round independently differ by about 1.4 times the error of one.
    errors = rounding_errors(sound, glim.device, peer_ids)
    spans = [errors[:n_dense], errors[n_dense:n_scored], errors[n_scored:], errors[n_scored:]]
    limits = {
        stage: 2 * statistics.fmean(span) for stage, span in zip(differences[sound], spans, strict=True)
    }
    print("\nmean difference of log-probabilities:")
    for stage, limit in limits.items():
        print(
            f"  {stage:18} {differences[sound][stage]:.4f}; limit {limit:.4f}; with the fault {differences[faulty][stage]:.4f}"
        )

    def failed_stages(folder):
        return [stage for stage, limit in limits.items() if not differences[folder][stage] <= limit]

    assert not failed_stages(sound)
    assert failed_stages(faulty)


# ---- Drafts ----


def draft_counters(server):
    """The steps that have verified drafts, and the drafts that they have accepted."""
    text = server.http.get("/metrics").text
    return [
        sum(map(float, re.findall(rf"^vllm:spec_decode_num_{name}_total{{.*}} (\S+)$", text, re.M)))
        for name in ("drafts", "accepted_tokens")
    ]


def first_drafts(server, prompt):
    """The first output token and the drafts that follow it, up to the first that is rejected.

    Neither server reports its drafts, but the model has only two answers, so whether a draft was accepted tells
    which it was. The first n drafts were accepted if one verify step is enough for a request of n + 2 tokens."""
    for n in range(1, N_DRAFTS + 1):
        before = draft_counters(server)
        tokens = complete(server, prompt, n + 2, temperature=0)["token_ids"]
        n_steps, n_accepted = (new - old for new, old in zip(draft_counters(server), before, strict=True))
        assert n_steps > 0 and set(tokens) <= set(ANSWERS)
        if n_steps > 1 or n_accepted < n:
            return [*tokens[:n], sum(ANSWERS) - tokens[n]]
    return tokens[: N_DRAFTS + 1]


def compare_drafts(ours, theirs):
    """For each place among a step's drafts, whether the two differed, in each probe that agreed up to there."""
    return [
        [
            a[n] != b[n]
            for a, b in zip(ours, theirs, strict=True)
            if min(len(a), len(b)) > n and a[:n] == b[:n]
        ]
        for n in range(1, N_DRAFTS + 1)
    ]


def test_mtp_drafts_agree_within_rounding(glim, programs, model, sizes, folders):
    (ours, peer), (sound, faulty), config = programs, folders, model.config(has_mtp=True)
    sample = with_two_answers(sampler_for(glim.device), *ANSWERS)
    write_weights(sound, config, sample)
    write_weights(faulty, config, with_wrong_tensors(sample, "eh_proj"))
    # One prompt in ten is much longer than the selection. None is very short, because vLLM zeroes the first
    # position's embedding in the MTP layer and glim, like SGLang, does not.
    noise, text = random.Random(1), text_config(config)
    lengths = [
        noise.randrange(64, 128) + (text["index_topk"] if i % 10 == 0 else 0) for i in range(sizes.n_probes)
    ]
    prompts = [noise.choices(range(text["vocab_size"]), k=length) for length in lengths]

    def drafts_of(program, folder):
        with served(program, folder, N_DRAFTS) as server:
            return [first_drafts(server, prompt) for prompt in prompts]

    theirs, shares = drafts_of(peer, sound), {}
    for folder in folders:
        places = compare_drafts(drafts_of(ours, folder), theirs)
        shares[folder] = sum(map(sum, places)) / sum(map(len, places))
        counts = ", ".join(f"{sum(place)} of {len(place)}" for place in places)
        print(
            f"\n{folder.name}: {shares[folder]:.1%} of drafts differ; by their place in the step, {counts}",
            end="",
        )
        assert folder is faulty or all(places), "a place in the step was never compared"
    assert shares[sound] <= MAX_DIFFERENT_DRAFTS < shares[faulty]
