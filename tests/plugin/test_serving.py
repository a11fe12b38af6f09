"""`vllm serve` with the back end GLIM beside `vllm serve` with FlashMLA, on a Hopper GPU. Pass `-s` for the figures.

The checkpoints are random, with two layers of the released widths. Their MLPs are dense, so there is no routing
that rounding could change. Both servers run with vLLM's CUDA graphs.
"""

import random
import shutil
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib.util import find_spec

import pytest

from peers.logprobs import complete, generate, mean_difference, score
from peers.servers import VLLM_COMMAND, Program
from support import ROOT
from support.bench_models import DSA_WIDE, FLASH_WIDE, sampler_for, write_weights

VOCABULARY, TOP_K, N_GENERATED = 4096, 2048, 128
SMALL = {"vocab_size": VOCABULARY, "eos_token_id": [1], "pad_token_id": 1, "n_routed_experts": 8}
KDA = {"gate_lower_bound": -5.0, "head_dim": 128, "short_conv_kernel_size": 4}
LAYERS = {
    "dsa": (DSA_WIDE, {"indexer_types": ["full", "shared"]}),
    "flash": (
        FLASH_WIDE,
        {
            "layer_types": ["linear_attention", "deepseek_sparse_attention"],
            "linear_attn_config": KDA | {"kda_layers": [0], "full_attn_layers": [1]},
        },
    ),
}
CASES = [(model, cache) for model in LAYERS for cache in ("auto", "fp8_ds_mla")]
BACK_ENDS = ["GLIM", "FLASHMLA_SPARSE"]  # FlashMLA serves both models with both formats
FLAGS = [
    "--max-model-len", 33024, "--max-num-seqs", 16, "--max-num-batched-tokens", 4096, "--no-enable-prefix-caching",
    "--kv-cache-memory-bytes", 512 << 20, "--gpu-memory-utilization", 0.05, "--max-cudagraph-capture-size", 64,
    "--worker-extension-cls", "plugin.worker_probes.WorkerProbes",
]  # fmt: skip


def write_checkpoint(folder, name):
    model, layers = LAYERS[name]
    config = replace(model, n_layers=2, n_dense=2, changes=SMALL | layers).config()
    del config["quantization_config"]
    return write_weights(folder, config, sampler_for("cuda"))


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def servers(request, tmp_path_factory):
    """One for each of BACK_ENDS. They start at the same time, because each takes about a minute."""
    if request.config.getoption("--device") != "cuda" or not find_spec("glim_vllm"):
        pytest.skip("this needs a GPU, and the plugin with its vLLM: see tests/plugin/run")
    (name, cache), folder = request.param, tmp_path_factory.mktemp("serving")
    model = write_checkpoint(folder / "model", name)
    program = Program(VLLM_COMMAND, False)

    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_SERVER_DEV_MODE", "1")
        patch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=":")
        stack.callback(shutil.rmtree, model)

        def start(back_end):
            flags = [*FLAGS, "--kv-cache-dtype", cache, "--attention-backend", back_end]
            log_file = folder / f"{back_end}.log"
            return stack.enter_context(program.serve(model, program.arguments(flags), log_file))

        yield at_once(start, BACK_ENDS)


def at_once(function, items):
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(function, items))


def random_prompts(*lengths):
    noise = random.Random(1)
    return [noise.choices(range(VOCABULARY), k=length) for length in lengths]


def call_worker(server, method):
    reply = server.http.post("/collective_rpc", json={"method": method})
    assert reply.status_code == 200, reply.text
    return reply.json()["results"][0]


@contextmanager
def timed_graphs(server):
    """Gives a list, which afterwards holds the GPU's milliseconds for each graph that was replayed meanwhile."""
    times = []
    call_worker(server, "time_graphs")
    try:
        yield times
    finally:
        times += call_worker(server, "graph_times")


# ---- Agreement ----


def differences(server, judge):
    """By stage, the mean distance of the server's log-probabilities from those of the judge's prefill.

    The requests run together, so some steps mix prefill with decode, and graphs are padded. One request grows
    past TOP_K as it decodes."""
    prompts = random_prompts(4355, 9001, TOP_K - 40, 70, 6000)
    with timed_graphs(server) as replays:
        generated = at_once(lambda prompt: generate(server, prompt, N_GENERATED), prompts)
    assert len(replays) >= N_GENERATED // 4, "decode did not use CUDA graphs"
    judged = [score(judge, ids) for ids, _ in generated]
    ours, theirs = score(server, generated[1][0]), judged[1]
    return {
        "dense prefill": mean_difference(ours[:TOP_K], theirs[:TOP_K]),
        "sparse prefill": mean_difference(ours[4096:], theirs[4096:]),
        "decode": mean_difference(
            [x for _, decoded in generated for x in decoded],
            [x for scores in judged for x in scores[-N_GENERATED:]],
        ),
    }


def test_log_probabilities_agree_within_rounding(servers):
    ours, theirs = servers
    assert "The attention back end GLIM" in ours.log_file.read_text()
    # vLLM's own decode and prefill compute the same numbers, so they differ only by rounding.
    limit = 2 * differences(theirs, theirs)["decode"]
    sound = differences(ours, theirs)
    call_worker(ours, "negate_an_indexer_head")
    faulty = differences(ours, theirs)
    call_worker(ours, "negate_an_indexer_head")

    print(f"\nmean difference of log-probabilities, with a limit of {limit:.4f}:")
    for stage in sound:
        print(f"  {stage:15} {sound[stage]:.4f}; with the fault {faulty[stage]:.4f}")
    assert all(difference <= limit for difference in sound.values())
    assert faulty["dense prefill"] <= limit < min(faulty["sparse prefill"], faulty["decode"])


# ---- Speed ----


def milliseconds(function):
    start = time.perf_counter()
    function()
    return 1000 * (time.perf_counter() - start)


def prefill_time(server, length):
    (prompt,) = random_prompts(length)
    return min(milliseconds(lambda: complete(server, prompt, 1, temperature=0)) for _ in range(3))


def decode_time(server, n_streams, length):
    """The median time of a step's graph. With two layers, the time between steps is that of vLLM's host code."""
    prompts = random_prompts(*[length] * n_streams)
    with timed_graphs(server) as replays:
        at_once(lambda prompt: complete(server, prompt, 192, temperature=0), prompts)
    return statistics.median(replays)


@pytest.mark.benchmark
def test_speed(servers):
    rows = {
        "prefill of 8,192 tokens": lambda server: prefill_time(server, 8192),
        "prefill of 32,768 tokens": lambda server: prefill_time(server, 32768),
        "decode of 1 stream at 32,768": lambda server: decode_time(server, 1, 32768),
        "decode of 16 streams at 4,096": lambda server: decode_time(server, 16, 4096),
    }
    print(f"\n{'ms':32}{BACK_ENDS[0]:>8}{BACK_ENDS[1]:>17}")
    for row, measure in rows.items():
        ours, theirs = map(measure, servers)
        print(f"{row:32}{ours:8.3f}{theirs:17.3f}")
