"""Random crossings of layouts with every other feature, against one rank that has room for everything.

A seed decides the servers and their requests. GLIM_CROSSINGS is the number of seeds, and GLIM_FIRST_SEED the first.
"""

import json
import os
import random
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from support import TINY
from support.draft_models import DFLASH2, DSPARK, DraftModel
from support.expected import MODELS, all_cases
from support.float_models import write_model
from support.gguf_models import GgufModel
from support.handovers import PREFILL
from support.layouts import deployed, tier_flags, transfer_flags
from support.model_configs import AWKWARD, dense, dsa, flash, kda
from support.random_model import write_random_model
from support.uploads import UPLOADS, make_upload

pytestmark = pytest.mark.extended

FIRST_SEED = int(os.environ.get("GLIM_FIRST_SEED", "0"))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("GLIM_CROSSINGS", "40")))

MAX_PAGES = 10  # of one sequence
# Around a page, and around the sizes from which sampling (16), expert parallelism (64) and attention (256) change.
SIZES = [1, 2, 15, 16, 17, 63, 64, 65, 127, 128, 129, 193, 255, 256, 257, 321, 513]
# These have no MTP layer, but unlike the tiny models they divide by three, and have more layers and awkward sizes.
SIX_HEADS = AWKWARD | {
    "num_attention_heads": 6,
    "vocab_size": 960,
    "index_topk": 128,
    "quantization_config": None,
}
RANDOM_MODELS = {
    "flash": flash("KFSKF", SIX_HEADS | kda(6, 16)) | {"quantization_config": None},
    "dsa": dsa("FSFSF", SIX_HEADS | {"qk_rope_head_dim": 24}),
    "qwen3": dense(
        "Qwen3", {"hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 6, "head_dim": 16}
    ),
}
MAX_STAGES = {"tiny-flash": 4, "tiny-dsa": 2, "flash": 4, "dsa": 3, "qwen3": 3}
DRAFT_MODELS = {
    "dflash": DraftModel("dflash", (0, 3), heads=(12, 1, 16), draft_vocab_size=320),
    "dflash2": DraftModel("dflash2", (1, 2), DFLASH2, heads=(12, 1, 16), has_mask_file=True),
    "dspark": DraftModel(
        "dspark", (1, 3), DSPARK, heads=(12, 12, 8), samples_from_anchor=True, has_own_tables=True
    ),
}


# ---- What a seed chooses ----


def random_layout(r, model):
    while True:
        tp = r.choice([1, 2, 2, 4] if model in MODELS else [1, 2, 3, 6])
        pp, dp = r.choice([1, 1, 2, 2, 3, 4]), r.choice([1, 1, 1, 2, 3])
        if 1 < tp * pp * dp <= 6 and pp <= MAX_STAGES[model]:
            break
    layout = f"tp{tp}-pp{pp}-dp{dp}"
    if model != "qwen3":
        layout += f"-dcp{r.choice([size for size in (1, 2, 2, 4, 4) if tp % size == 0])}"
        layout += r.choice(["", "-ep", "-ep"])
    return f"hosts:{layout}" if tp * pp * dp % 2 == 0 and r.random() < 0.15 else layout


@dataclass
class Crossing:
    model: str
    weights: str
    cache_type: str
    drafter: str | None
    n_drafts: int
    has_lookup: bool
    layout: str
    # A "transfer" goes to a decode server with the other layout, and a "restart" gives that layout the disk cache.
    sequel: str | None
    other_layout: str
    limits: list[object]

    @staticmethod
    def of(r):
        model = r.choice([*MODELS, *MODELS, *RANDOM_MODELS])
        is_tiny, is_dense = model in MODELS, model == "qwen3"
        layout = random_layout(r, model)
        max_seqs = r.choice([2, 5, 17, 20])
        limits = ["--max-num-seqs", max_seqs]
        limits += ["--max-num-batched-tokens", r.choice([20, 63, 64, 65, 255, 256, 257, 300, 300, 600, 600])]
        limits += ["--num-gpu-blocks-override", r.choice([MAX_PAGES, MAX_PAGES + 3, 64])]
        if r.random() < 0.3 and not is_dense:
            limits += ["--host-experts", 1, "--missed-experts", r.choice(["cpu", "gpu"])]
        sequel = r.choice([None, None, "transfer", "restart"])
        return Crossing(
            model=model,
            weights=r.choice(["official", "official", "gguf", r.choice(list(UPLOADS))])
            if is_tiny
            else "random",
            # In a random model, one value that rounds the other way can change which tokens and experts are selected.
            cache_type=r.choice(["auto", "auto", "auto", "fp8", "fp8", "bfloat16"]) if is_tiny else "auto",
            drafter=r.choice([None, *["mtp"] * 2 * is_tiny, *DRAFT_MODELS]),
            n_drafts=r.choice([1, 2, 3, 5]),
            has_lookup=r.random() < 0.4,
            layout=layout,
            sequel=sequel,
            other_layout=layout if sequel == "restart" and r.random() < 0.5 else random_layout(r, model),
            limits=limits,
        )


def random_request(r, texts):
    """Prompts share their starts, for the prefix cache, and repeat themselves, for prompt lookup."""
    request = {
        "prompt": r.choice(texts)[: r.choice(SIZES)],
        "max_tokens": r.choice([1, 3, 8, 12]),
        # At a high temperature the noise, which a draft shares with its token, lets even random drafts pass.
        "temperature": r.choice([0, 1, 6]),
        "seed": r.randrange(1000),
        "logprobs": 1,
        "ignore_eos": True,
    }
    return request | r.choice(
        [
            {},
            {"echo": True},
            {"n": 3, "temperature": 6},
            {"n": 18, "temperature": 6, "max_tokens": 4, "prompt": request["prompt"][:65]},
            {"frequency_penalty": -2, "repetition_penalty": 0.8},
            {"structured_outputs": {"regex": "(ab[0-9]){9}"}, "ignore_eos": False},
        ]
    )


def random_requests(r, crossing):
    pieces = [r.choices(range(900), k=r.randrange(3, 40)) for _ in range(12)]
    texts = [[token for piece in r.choices(pieces, k=200) for token in piece] for _ in range(2)]
    requests = [random_request(r, texts) for _ in range(5)]
    if (crossing.model, crossing.weights) == ("tiny-flash", "official"):
        image = all_cases("tiny-flash")["picture-red"]["request"]
        requests.append(image | {"temperature": 0, "max_tokens": 4, "logprobs": True})
    return requests


# ---- Files ----


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @cache
    def make(model, weights):
        path = tmp_path_factory.mktemp(weights) / model
        if weights == "official":
            return TINY / model
        if weights == "random":
            write_random_model(path, RANDOM_MODELS[model])
            shutil.copy(TINY / "tiny-dsa/tokenizer.json", path)
            return path
        if weights == "gguf":
            r = random.Random(0)
            made = GgufModel(model, lambda _: Type[r.choice(["BF16", "Q8_0", "Q5_1", "Q4_0"])])
            return made.write(path.with_suffix(".gguf"))
        if weights in DRAFT_MODELS:
            target = RANDOM_MODELS.get(model) or json.loads((TINY / model / "config.json").read_text())
            return DRAFT_MODELS[weights].write(path, target)
        return write_model(path, model, *make_upload(model, weights)[:2])

    return make


def model_flags(crossing, checkpoint):
    """The flags that the reference has too."""
    flags = ["--dtype", "float32", "--kv-cache-dtype", crossing.cache_type, "--max-model-len", 64 * MAX_PAGES]
    flags += ["--target-step-ms", -1]  # so that a slow machine still takes large steps
    if not crossing.drafter and not crossing.has_lookup:
        return flags
    config = {"method": crossing.drafter or "ngram", "num_speculative_tokens": crossing.n_drafts}
    if crossing.drafter in DRAFT_MODELS:
        config |= {"method": crossing.drafter[:6], "model": str(checkpoint(crossing.model, crossing.drafter))}
    if crossing.has_lookup:
        config |= {"prompt_lookup_min": 1, "prompt_lookup_max": 4}
    return [*flags, "--speculative-config", json.dumps(config | {"adaptive": False})]


# ---- Asking and comparing ----


def ask(server, request, prefill=None):
    """Each choice's tokens and log-probabilities."""
    route = "/v1/chat/completions" if "messages" in request else "/v1/completions"
    if prefill:
        ticket = prefill.post(route, **request | PREFILL)["kv_transfer_params"]
        request = request | {"kv_transfer_params": ticket}
    answers = []
    for choice in server.post(route, **request, return_token_ids=True)["choices"]:
        listed = choice["logprobs"]
        logprobs = listed.get("token_logprobs") or [row["logprob"] for row in listed["content"]]
        answers.append((choice["token_ids"], [x for x in logprobs if x is not None]))
    return answers


def ask_at_once(server, requests, prefill=None):
    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(lambda request: ask(server, request, prefill), requests))


def assert_same(crossing, requests, answers, expected):
    tolerance = 0.001 if crossing.cache_type == "auto" else 0.01  # as in test_layouts.py
    for request, ours, theirs in zip(requests, answers, expected, strict=True):
        brief = request | {"prompt": len(request.get("prompt", []))}
        assert [ids for ids, _ in ours] == [ids for ids, _ in theirs], brief
        errors = np.concatenate([np.subtract(a, b) for (_, a), (_, b) in zip(ours, theirs, strict=True)])
        assert np.abs(errors).mean() <= tolerance, brief


def accepted_drafts(server, requests):
    """A fault in a drafter changes no answer, so this counts the drafts that a lone, uncached request accepts."""
    prompt = max((request.get("prompt", []) for request in requests), key=len)[:321]
    before = server.metric("spec_decode_num_accepted_tokens_total")
    request = {"prompt": prompt, "temperature": 4, "seed": 1, "max_tokens": 16, "ignore_eos": True}
    server.post("/v1/completions", **request, cache_salt="alone")
    return server.metric("spec_decode_num_accepted_tokens_total") - before


def report(server):
    """With -s, shows what the requests reached."""
    pattern = r"^vllm:(\w*(?:preemptions|cache\w*hits|fetched|accepted_tokens))_total\{.*\} ([1-9]\d*)"
    print(
        "reached:",
        *(f"{name}={n}" for name, n in re.findall(pattern, server.http.get("/metrics").text, re.M)),
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_a_crossing_answers_as_one_rank_does(glim, checkpoint, tmp_path, monkeypatch, seed):
    if glim.device != "cpu":
        pytest.skip("on a GPU, rounding changes the samples")
    monkeypatch.setenv("GLIM_CLUSTER_KEY", "with which a decode server caches what it fetches")
    r = random.Random(seed)
    crossing = Crossing.of(r)
    print(crossing)
    requests = random_requests(r, crossing)
    path, flags = checkpoint(crossing.model, crossing.weights), model_flags(crossing, checkpoint)
    counts_drafts = crossing.drafter and not crossing.has_lookup and not crossing.sequel
    with glim.serve(path, *flags, "--max-num-seqs", 8, "--num-gpu-blocks-override", 128) as reference:
        expected = ask_at_once(reference, requests)
        n_accepted = counts_drafts and accepted_drafts(reference, requests)

    flags += crossing.limits
    if crossing.sequel == "transfer":
        with (
            deployed(glim, path, crossing.layout, flags + transfer_flags("kv_producer")) as (prefill, _),
            deployed(glim, path, crossing.other_layout, flags + transfer_flags("kv_consumer")) as (decode, _),
        ):
            for _ in range(2):
                assert_same(crossing, requests, ask_at_once(decode, requests, prefill), expected)
            report(decode)
        return

    flags += tier_flags(128 << 20, tmp_path if crossing.sequel else None, 256 << 20)
    with deployed(glim, path, crossing.layout, flags) as (server, _):
        assert_same(crossing, requests, ask_at_once(server, requests), expected)
        if counts_drafts:
            assert accepted_drafts(server, requests) == n_accepted
        if not crossing.sequel:  # this time from the prefix cache
            assert_same(crossing, requests, ask_at_once(server, requests), expected)
        report(server)
    if crossing.sequel:
        with deployed(glim, path, crossing.other_layout, flags) as (server, _):
            assert_same(crossing, requests, ask_at_once(server, requests), expected)
            report(server)
