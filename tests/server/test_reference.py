"""Both tiny models give transformers' outputs over HTTP, however the requests are batched.

Run with -s to see the measured errors.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from support import TINY
from support.cases import generate, score, tolerances
from support.expected import MODELS, all_cases, text_cases

# The longest case fills 34 pages of 64 tokens.
PAGES = 34
CONTEXT = ["--max-model-len", PAGES * 64, "--max-num-seqs", 32]
ROOMY = [*CONTEXT, "--num-gpu-blocks-override", 512]


def pytest_generate_tests(metafunc):
    on_cpu = metafunc.config.getoption("--device") == "cpu"
    metafunc.parametrize("model", MODELS)
    can_be_exact = on_cpu and metafunc.function is not test_with_an_fp8_cache
    # Float32's tolerance is the tighter, so on the CPU the other ways of batching repeat in BF16 only on request.
    is_repeat = can_be_exact and metafunc.function is not test_alone_and_all_at_once
    rounded = pytest.param("bfloat16", marks=[pytest.mark.extended] if is_repeat else [])
    metafunc.parametrize("dtype", ["float32", rounded] if can_be_exact else [rounded])


@pytest.fixture
def check(glim, model, dtype):
    answer = partial(generate, rounds_to_fp8=glim.device == "cuda")
    output_tolerance, prompt_tolerance = tolerances(glim.device, model, dtype)

    def run(server, label, *, at_once, ballast=()):
        cases = list(all_cases(model).values())
        assert len(cases) == {"tiny-flash": 21, "tiny-dsa": 19}[model]
        work = [(answer, case) for case in [*ballast, *cases]] + [(score, case) for case in cases]
        with ThreadPoolExecutor(len(work) if at_once else 1) as pool:
            errors = list(pool.map(lambda item: item[0](server, item[1]), work))
        outputs, prompts = [], []
        for (step, case), error in zip(work, errors, strict=True):
            (outputs if step is answer else prompts).append((error, case["name"]))
        worst_output, worst_prompt = max(outputs), max(prompts)
        state = server.http.get("/health").json()
        print(
            f"\n{model} {glim.device} {dtype} {label}: output error {worst_output[0]:.5f} ({worst_output[1]}),"
            f" prompt error {worst_prompt[0]:.5f} ({worst_prompt[1]}), {state['preemptions']} preemptions"
        )
        assert worst_output[0] <= output_tolerance, worst_output
        assert worst_prompt[0] <= prompt_tolerance, worst_prompt
        assert (state["free_pages"], state["free_slots"]) == (state["pages"], state["slots"])
        return state

    return run


@pytest.mark.heavy
def test_alone_and_all_at_once(glim, model, dtype, check):
    with glim.serve(TINY / model, "--dtype", dtype, *ROOMY) as server:
        alone = check(server, "alone", at_once=False)["steps"]
        together = check(server, "all at once", at_once=True)["steps"] - alone
    assert together < alone, "the requests never shared a step"


@pytest.mark.heavy
def test_with_37_tokens_a_step(glim, model, dtype, check):
    with glim.serve(TINY / model, "--dtype", dtype, *ROOMY, "--max-num-batched-tokens", 37) as server:
        steps = check(server, "37 tokens a step", at_once=True)["steps"]
    assert 37 * steps >= 2 * sum(len(case["prompt_ids"]) for case in text_cases(model).values())


@pytest.mark.heavy
def test_with_an_fp8_cache(glim, model, dtype, check):
    flags = ["--dtype", dtype, "--kv-cache-dtype", "fp8", "--max-num-batched-tokens", 300]
    with glim.serve(TINY / model, *ROOMY, *flags) as server:
        assert "cache type fp8_e4m3" in server.log
        check(server, "FP8 cache", at_once=True)


@pytest.mark.heavy
def test_with_drafts(glim, model, dtype, check):
    drafts = '{"method": "mtp", "num_speculative_tokens": 3, "adaptive": false}'
    cache = "auto" if dtype == "float32" else "fp8"
    with glim.serve(
        TINY / model, "--dtype", dtype, *ROOMY, "--speculative-config", drafts, "--kv-cache-dtype", cache
    ) as server:
        check(server, f"3 drafts, cache {cache}", at_once=True)


@pytest.mark.heavy
def test_with_half_of_the_experts_in_host_memory(glim, model, dtype, check):
    """Between them, the two models cover each way of running an offloaded expert, with and without drafts."""
    flags = ["--missed-experts", "cpu" if (model == "tiny-flash") == (dtype == "bfloat16") else "gpu"]
    # Experts move only between steps, so the long prompts, which bring most of the uses, must take several.
    flags += ["--max-num-batched-tokens", 256]
    if model == "tiny-dsa":
        flags += ["--speculative-config", '{"method": "mtp", "num_speculative_tokens": 2, "adaptive": false}']
    with glim.serve(
        TINY / model, "--dtype", dtype, *CONTEXT[:2], "--host-experts", 4, "--max-num-seqs", 5, *flags
    ) as server:
        check(server, "experts on the host", at_once=True)
        assert server.metric("expert_swaps_total") > 0
        assert 0.5 < server.metric("expert_hit_rate") < 1


@pytest.mark.heavy
def test_under_forced_preemption(glim, model, dtype, check):
    # Each count enters on one page and grows to four, so twelve of them cannot all finish in the cache.
    # Their salts keep them from sharing pages. A fast server may finish each before the next has come, so the
    # last asks for twelve at once.
    count = text_cases(model)["count"]
    ballast = [count | {"request": count["request"] | {"cache_salt": str(i)}} for i in range(12)]
    ballast[-1]["request"]["n"] = 12
    with glim.serve(TINY / model, "--dtype", dtype, *CONTEXT, "--num-gpu-blocks-override", PAGES) as server:
        assert check(server, "preempted", at_once=True, ballast=ballast)["preemptions"] > 0
