"""Every parallel layout gives the same results as one rank. Pass -s to see the errors.

On the CPU the activations are float32, so that a sum that is missing or counted twice cannot hide in rounding.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import combinations, product
from statistics import fmean

import pytest

from support import TINY
from support.cases import alternatives, generate, tolerances
from support.expected import MODELS, all_cases
from support.handovers import over_tcp
from support.layouts import deployed

pytestmark = pytest.mark.heavy

LAYOUTS = ["tp2", "tp4", "dp2", "tp2-ep", "tp4-dp2-ep", "hosts:tp2-dp2-ep", "tp2>tp2", "tp2>tp4"]
CACHES = ["auto", "bfloat16", "fp8"]
TABLE = [
    (layout, cache, MODELS[(i + j) % 2], (i // 2 + j) % 3 == 0)
    for (i, layout), (j, cache) in product(enumerate(LAYOUTS), enumerate(CACHES))
]
# These layouts are crossed in full with the models, the FP8 cache, MTP and KV transfers to and from
# another layout. Every row also uses the prefix cache, and every row of tiny-flash has images. They take the quick
# cases, in steps so small that a prompt has several chunks in flight.
CROSSED = {"pp2": "tp2", "pp3": "pp2", "tp2-pp2": "pp3", "tp2-dcp2": "tp4-dcp4", "tp4-dcp4": "tp2"}
CROSSING = [
    (deployment, cache, model, drafts)
    for layout, other in CROSSED.items()
    for deployment in [layout, f"{layout}>{other}", f"{other}>{layout}"]
    for cache, model, drafts in product(["auto", "fp8"], MODELS, [False, True])
    if "pp3" not in deployment or model == "tiny-flash"  # tiny-dsa's last two layers share an indexer
]
FURTHER = [
    ("hosts:tp2-pp2", "auto", "tiny-flash", True),
    ("tp2-pp2-dcp2>pp2", "auto", "tiny-flash", True),
    ("pp2>pp2", "auto", "tiny-dsa", True),
    ("pp2-dp2", "auto", "tiny-dsa", True),
    ("tp2-pp2-dp2-ep", "auto", "tiny-flash", True),
    ("hosts:tp2", "auto", "tiny-flash", True),
    ("hosts:tp4", "auto", "tiny-dsa", True),
    ("tp2-dcp2-pp2", "auto", "tiny-dsa", True),
    ("tp2-dcp2-dp2-ep", "auto", "tiny-flash", True),
]
# A layout that ends with OVERLAPPING runs nearly every prefill in halves, with the all-reduces in a second stream.
OVERLAPPING = "+overlap"
OVERLAPPED = [
    ("tp2+overlap", "auto", "tiny-flash", True),
    ("tp4+overlap", "auto", "tiny-dsa", False),
    ("hosts:tp2+overlap", "auto", "tiny-dsa", True),
    ("tp2-pp2-dcp2+overlap", "auto", "tiny-flash", True),
    ("tp2-ep+overlap", "auto", "tiny-flash", False),
]
# CI runs only these of them, the first of OVERLAPPED, and the rows of TABLE with the default cache.
COVERING = [
    ("pp2", "auto", "tiny-dsa", False),
    ("pp3", "auto", "tiny-flash", True),
    ("tp2-pp2>pp3", "fp8", "tiny-flash", False),
    ("pp2>tp2", "fp8", "tiny-dsa", True),
    ("tp4-dcp4", "auto", "tiny-flash", True),
    ("tp2-dcp2>tp4-dcp4", "fp8", "tiny-dsa", True),
]
# Ranks that share a GPU take turns on it, so there each exchange takes milliseconds.
ON_A_GPU = [
    ("tp2", "auto", "tiny-flash", True),
    ("tp2", "fp8", "tiny-dsa", False),
    ("tp4-dp2-ep", "auto", "tiny-flash", False),
    ("dp2-ep", "fp8", "tiny-dsa", True),
    ("tp2>tp1", "fp8", "tiny-flash", True),
    ("tcp:tp1>tp1", "auto", "tiny-flash", True),
    ("pp2", "fp8", "tiny-dsa", True),
    ("pp3", "auto", "tiny-flash", True),
    ("tp2-pp2>pp3", "fp8", "tiny-flash", False),
    ("tp4-dcp4", "auto", "tiny-flash", True),
    ("tp2>tp2-dcp2", "fp8", "tiny-dsa", True),
    ("tp2+overlap", "auto", "tiny-flash", True),
    ("hosts:tp2+overlap", "auto", "tiny-dsa", True),
]
SHORT_CASES = ["chat-france", "two-plus-two", "needle-40", "needle-230"]
QUICK_CASES = ("chat-france", "count", "tool-parallel", "needle-8", "needle-40", "picture-red")
SIZES = [
    "--max-model-len",
    34 * 64,
    "--max-num-seqs",
    8,
    "--num-gpu-blocks-override",
    128,
    "--max-num-batched-tokens",
    512,
]
DRAFTS = [
    "--speculative-config",
    json.dumps({"method": "mtp", "num_speculative_tokens": 2, "adaptive": False}),
]


def pytest_generate_tests(metafunc):
    if "layout" in metafunc.fixturenames:
        is_cpu = metafunc.config.getoption("--device") == "cpu"
        usual = [row for row in TABLE if row[1] == "auto"] + COVERING + OVERLAPPED[:1]
        extended = [
            pytest.param(*row, marks=pytest.mark.extended)
            for row in dict.fromkeys(TABLE + CROSSING + FURTHER + OVERLAPPED)
            if row not in usual
        ]
        metafunc.parametrize(("layout", "cache", "model", "drafts"), usual + extended if is_cpu else ON_A_GPU)


def test_the_table_has_every_pair_of_settings():
    values = [LAYOUTS, CACHES, MODELS, [False, True]]
    for a, b in combinations(range(len(values)), 2):
        assert {(row[a], row[b]) for row in TABLE} == set(product(values[a], values[b]))


def at_once(function, cases):
    with ThreadPoolExecutor(len(cases)) as pool:
        return dict(zip(cases, pool.map(function, cases.values()), strict=True))


@pytest.fixture(scope="module")
def cases_of_one_rank(glim):
    """The cases, but expecting one rank's top five log-probabilities with that cache type, not transformers'."""

    @lru_cache
    def make(model, cache, names):
        cases = {name: all_cases(model)[name] for name in names}
        with glim.serve(TINY / model, *SIZES, "--dtype", "float32", "--kv-cache-dtype", cache) as server:
            rows = at_once(lambda case: alternatives(server, case), cases)
        return {
            name: case
            | {
                "top_logprobs": [
                    [(int(key[9:]), x) for key, x in list(row.items())[:5]] for row in rows[name]
                ]
            }
            for name, case in cases.items()
        }

    return make


def test_a_layout_answers_every_case(glim, cases_of_one_rank, layout, cache, model, drafts):
    """Guards against experts' partial sums that are never combined, and state that is resharded wrongly."""
    flags = [*SIZES, "--kv-cache-dtype", cache, *(DRAFTS if drafts else [])]
    if layout.endswith(OVERLAPPING):
        layout = layout.removesuffix(OVERLAPPING)
        flags += ["--tp-overlap-threshold", 16, "--enforce-eager"]  # a step in piecewise graphs stays whole
    if glim.device != "cpu":
        cases = {
            name: case for name, case in all_cases(model).items() if name in [*SHORT_CASES, "picture-red"]
        }
        tolerance = tolerances(glim.device, model, "bfloat16")[0]
    else:
        flags += ["--dtype", "float32"]
        cases, tolerance = all_cases(model), 0.001
        if (layout, cache, model, drafts) in [*CROSSING, *COVERING]:
            flags += ["--max-num-batched-tokens", 96]
            cases = {name: case for name, case in cases.items() if name in QUICK_CASES}
        if cache != "auto":
            cases, tolerance = cases_of_one_rank(model, cache, tuple(cases)), 0.01
    is_over_tcp = layout.startswith("tcp:")
    glim, layout = over_tcp(glim) if is_over_tcp else glim, layout.removeprefix("tcp:")
    with deployed(glim, TINY / model, layout, [*flags, "--log-level", "DEBUG"]) as (front, servers):
        errors = at_once(lambda case: generate(front, case, rounds_to_fp8=glim.device != "cpu"), cases)
        # A lone request leaves any other replica idle, and this one also finds its prefix cached.
        hits = servers[0].metric("prefix_cache_hits_total")
        errors["again"] = generate(front, cases["needle-40"], rounds_to_fp8=glim.device != "cpu")
        assert servers[0].metric("prefix_cache_hits_total") > hits
        if drafts:
            assert servers[-1].metric("spec_decode_num_accepted_tokens_total") > 0
        if ">" in layout:
            assert servers[1].metric("handovers_fetched_total") >= len(errors)
            servers[0].wait_for_log(
                f"decode server at 127.0.0.1 use {'TCP' if is_over_tcp else 'UCX'}", timeout=10
            )
        if layout == "tp2":
            assert "one_shot" in servers[0].log
    print(f"\n{layout} {cache} {model}: worst {max(errors.values()):.5f}, mean {fmean(errors.values()):.5f}")
    assert max(errors.values()) <= tolerance, errors
