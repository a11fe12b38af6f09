"""Model shapes that parallel layouts must fit or refuse, routing among replicas, and ranks that fail or do not match."""

import hmac
import json
import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

import pytest

from support import TINY
from support.checkpoints import fine_tuned
from support.expected import text_cases
from support.float_models import (
    SMALL,
    assert_answers,
    assert_scores,
    exact_flags,
    plain_logprobs,
    served_logprobs,
    write_model,
)
from support.four_bits import quantised
from support.gguf_models import GgufModel, Type
from support.layouts import (
    JOINING,
    children_of,
    free_port,
    holds_nothing,
    is_running,
    listening_ports,
    rank_flags,
    two_hosts,
    wait_until,
)
from support.model_configs import RESIZED, dense, dsa, flash, kda
from support.namespaces import isolated
from support.random_model import random_prompt, write_random_model

FLASH = TINY / "tiny-flash"
FRANCE = {"prompt": "The capital of France is", "max_tokens": 2, "temperature": 0}
ENDLESS = {"prompt": "Count to 99", "max_tokens": 500, "ignore_eos": True, "n": 50}


@pytest.fixture(autouse=True)
def on_the_cpu(glim):
    if glim.device != "cpu":
        pytest.skip("test_layouts.py has those for a GPU")


# ---- Formats and shapes ----


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("scheme", "layout"),
    [("nvfp4", "tp2"), ("modelopt", "tp4-dp2-ep"), ("int4-32-asymmetric", "tp4"), ("int4-128", "tp4")],
)
def test_four_bit_weights_are_sliced(glim, tmp_path, scheme, layout):
    config, tensors, arrays = quantised("tiny-flash", scheme)
    expected = plain_logprobs("glim", glim, tmp_path / "plain", "tiny-flash", arrays)
    folder = write_model(tmp_path / "small", "tiny-flash", config, tensors)
    with glim.serve(folder, *exact_flags(glim), *rank_flags(glim, layout)) as server:
        assert_scores(glim, server, "tiny-flash", expected)
        assert_answers(server, "tiny-flash")
        assert ("the routed experts are distributed whole" in server.log) == (scheme == "int4-128")


@pytest.mark.heavy
@pytest.mark.parametrize(("model", "kind"), [("tiny-flash", Type.Q5_1), ("tiny-dsa", Type.Q4_K)])
def test_a_gguf_is_sliced_between_its_blocks(glim, tmp_path, model, kind):
    made = GgufModel(model, lambda _: kind)
    expected = plain_logprobs("glim", glim, tmp_path / "plain", model, made.dequantised)
    with glim.serve(made.write(tmp_path / "tiny.gguf"), *exact_flags(glim), "-tp", 2) as server:
        assert_scores(glim, server, model, expected)
        assert ("in q4_k cannot be cut into 2 slices of whole blocks" in server.log.lower()) == (
            kind == Type.Q4_K
        )


def test_each_rank_offloads_its_own_experts(glim):
    with glim.serve(
        FLASH, *SMALL, *rank_flags(glim, "dp2-ep"), "--host-experts", 2, "--missed-experts", "cpu"
    ) as server:
        assert_answers(server, "tiny-flash")
        assert 0 < server.metric("expert_hit_rate") < 1


EIGHT_HEADS = RESIZED | {"num_attention_heads": 8, "intermediate_size": 1024, "n_routed_experts": 11}
GENERATED = {
    "flash": (flash("KF", EIGHT_HEADS | kda(8)), "tp8"),
    "dsa": (dsa("FS", EIGHT_HEADS), "tp2-dp3-ep"),
    "qwen3": (
        dense(
            "Qwen3", {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 32, "hidden_size": 96}
        ),
        "tp4",
    ),
    "llama": (
        dense(
            "Llama", {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 32, "hidden_size": 96}
        ),
        "tp2",
    ),
}


@pytest.mark.heavy
@pytest.mark.parametrize("name", GENERATED)
def test_a_generated_model_matches_one_rank_and_attends_to_its_first_token(glim, tmp_path, name):
    """Flash runs with a production command line. The others have uneven experts per rank, or replicated KV heads."""
    config, layout = GENERATED[name]
    write_random_model(tmp_path, config)
    flags = [
        "--skip-tokenizer-init",
        "--dtype",
        "float32",
        "--max-model-len",
        256,
        "--max-num-batched-tokens",
        1024,
    ]
    if name == "flash":
        flags += [
            "--max-num-seqs",
            1024,
            "--gpu-memory-utilization",
            0.9,
            "--no-enable-prefix-caching",
            "--disable-uvicorn-access-log",
        ]
        flags += ["--trust-remote-code", "--compilation-config", '{"cudagraph_mode": "FULL_AND_PIECEWISE"}']
        flags += ["--kv-cache-dtype", "fp8", "--block-size", 1]
    prompt = random_prompt(config, 100)
    with glim.serve(tmp_path, *flags) as server:
        expected = served_logprobs(server, prompt)
    with glim.serve(tmp_path, *flags, *rank_flags(glim, layout)) as server:
        same, changed = served_logprobs(server, prompt), served_logprobs(server, [prompt[0] + 1, *prompt[1:]])
    assert fmean(abs(a - b) for a, b in zip(same, expected, strict=True)) < (
        0.01 if name == "flash" else 0.001
    )
    assert max(abs(a - b) for a, b in zip(same[5:], changed[5:], strict=True)) > 0.01


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-tp", 3], "does not divide this model's heads; it may be 1, 2, 4"),
        (["-tp", 4, "--nnodes", 3], "--nnodes 3 does not divide the 4 ranks"),
        (["-tp", 2, "--nnodes", 2, "--node-rank", 2], "is not below --nnodes"),
        (["-tp", 2, "--nnodes", 2, "--node-rank", 1], "--headless goes with"),
        (["-tp", 2, "--rank-devices", "0"], "for each of this host's 2 ranks"),
        (["-pp", 5], "--pipeline-parallel-size may be at most 4 for this model"),
        (["-pp", 2, "--deterministic"], "cannot be combined with --pipeline-parallel-size"),
        (["-tp", 32, "-dp", 9], "above the limit of 256"),
        (["-dp", 3, "--data-parallel-size-local", 2], "--data-parallel-size-local 2 does not divide"),
    ],
)
def test_an_impossible_layout_is_refused(glim, flags, message):
    result = glim.run("serve", FLASH, "--device", "cpu", "--port", 0, *flags, timeout=20)
    assert result.returncode > 0
    assert message in result.stderr


# ---- Serving ----


@pytest.mark.parametrize("layout", ["dp2", "tp2-dp2-ep", "pp2-dp2-ep"])
def test_masks_biases_and_penalties_reach_every_rank(glim, layout):
    """A follower cannot read the leader's memory, so all of these must travel in the step's message."""
    story = {
        "messages": [{"role": "user", "content": "Tell me a story."}],
        "seed": 3,
        "max_tokens": 24,
        "temperature": 1,
    }
    bodies = [
        story | {"frequency_penalty": 1.5, "logit_bias": {"300": 3}},
        story | {"structured_outputs": {"regex": "[a-m ]{30}"}},
    ]
    bodies = [body | {"return_token_ids": True, "max_tokens": 60} for body in bodies]
    flags = [
        *SMALL,
        "--dtype",
        "float32",
        "--speculative-config",
        json.dumps({"method": "mtp", "num_speculative_tokens": 2}),
    ]

    def ask(server, body, rank):
        reply = server.http.post(
            "/v1/chat/completions", json=body, headers={"X-data-parallel-rank": str(rank)}
        )
        return reply.json()["choices"][0]["token_ids"]

    with glim.serve(FLASH, *flags) as server:
        expected = [ask(server, body, 0) for body in bodies]
    with glim.serve(FLASH, *flags, *rank_flags(glim, layout)) as server, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda i: ask(server, bodies[i % 2], i // 2), range(4))) == 2 * expected
        assert server.post("/v1/completions", **FRANCE)["system_fingerprint"].endswith(
            {"dp2": "-tp1-pp1-dp2", "tp2-dp2-ep": "-tp2-pp1-dp2-ep", "pp2-dp2-ep": "-tp1-pp2-dp2-ep"}[layout]
        )


def test_a_request_goes_to_the_replica_that_it_names_or_that_has_its_prefix(glim):
    body = {"prompt": text_cases("tiny-flash")["needle-40"]["prompt_ids"], "max_tokens": 1}

    def cached(headers):
        return (
            server.http.post("/v1/completions", json=body, headers=headers).json()["usage"][
                "prompt_tokens_details"
            ]["cached_tokens"]
            > 0
        )

    with glim.serve(FLASH, "--max-model-len", 1024, "-dp", 3, "--enable-prompt-tokens-details") as server:
        assert [cached({"X-data-parallel-rank": rank}) for rank in "2212"] == [False, True, False, True]
        assert [cached({}) for _ in range(3)] == [True] * 3
        refused = server.http.post("/v1/completions", json=body, headers={"X-data-parallel-rank": "3"})
        assert (refused.status_code, "from 0 to 2" in refused.text) == (400, True)
        assert listening_ports([server.process.pid, *children_of(server)]) == {("127.0.0.1", server.port)}


def test_sigterm_to_the_whole_group_lets_requests_finish(glim):
    with glim.serve(FLASH, *SMALL, "-tp", 2) as server, ThreadPoolExecutor(1) as pool:
        reply, children = (
            pool.submit(server.post, "/v1/completions", **ENDLESS | {"n": 1, "max_tokens": 200}),
            children_of(server),
        )
        wait_until(lambda: not holds_nothing(server))
        for pid in [*children, server.process.pid]:
            os.kill(pid, signal.SIGTERM)
        assert reply.result()["usage"]["completion_tokens"] == 200
        server.process.wait(20)
    assert not any(map(is_running, children))


# ---- Failures ----


@pytest.mark.parametrize(
    ("layout", "rank", "how"),
    [
        ("tp2-dp2-ep", 1, signal.SIGKILL),
        ("tp2-dp2-ep", 3, signal.SIGKILL),
        ("tp2-dp2-ep", 0, signal.SIGKILL),
        pytest.param("tp2-dp2-ep", 3, signal.SIGSTOP, marks=pytest.mark.extended),
        ("pp4", 1, signal.SIGKILL),
        pytest.param("pp4", 3, signal.SIGKILL, marks=pytest.mark.extended),
        pytest.param("pp4", 0, signal.SIGKILL, marks=pytest.mark.extended),
        pytest.param("pp4", 3, signal.SIGSTOP, marks=pytest.mark.extended),
    ],
)
def test_a_rank_that_dies_or_hangs_ends_all(glim, layout, rank, how):
    """Ranks 0 and 1 are on the leader's host."""
    with (
        two_hosts(glim, FLASH, *SMALL, *rank_flags(glim, layout), exit_status=None) as (leader, second),
        ThreadPoolExecutor(1) as pool,
    ):
        ranks = [leader.process.pid, *children_of(leader), second.process.pid, *children_of(second)]
        reply = pool.submit(leader.http.post, "/v1/completions", json=ENDLESS)
        wait_until(lambda: not holds_nothing(leader))
        os.kill(ranks[rank], how)
        if rank != 0:
            assert reply.result().status_code in (500, 503)
            assert f"rank {rank} has" in reply.result().text
            assert leader.http.get("/health").status_code == 503
        wait_until(lambda: not any(map(is_running, ranks)))
        assert 0 not in (leader.process.wait(), second.process.wait())


def start_both(glim, theirs, second_model=FLASH):
    flags = ["--device", "cpu", "--port", 0, *SMALL, "-tp", 2, "--nnodes", 2, "--master-port", free_port()]
    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(
            glim.run, "serve", second_model, *flags, "--node-rank", 1, "--headless", *theirs, timeout=30
        )
        return glim.run("serve", FLASH, *flags, timeout=30), second.result()


@pytest.mark.parametrize(
    ("theirs", "message"),
    [
        (["--kv-cache-dtype", "fp8"], "differ in --kv-cache-dtype: rank 0 has auto, and rank 1 has fp8"),
        (["-tp", 1, "-dp", 2], "differ in their layout"),
        (["-tp", 4], "the hosts differ in their layouts"),
        ("tiny-dsa", "differ in the model's config"),
    ],
)
def test_hosts_that_differ_do_not_serve(glim, theirs, message):
    for result in (
        start_both(glim, [], TINY / theirs) if isinstance(theirs, str) else start_both(glim, theirs)
    ):
        assert result.returncode == 1
        assert message in result.stderr


def test_hosts_with_different_fine_tunes_do_not_serve(glim, tmp_path):
    for result in start_both(glim, [], fine_tuned(FLASH, tmp_path / "tuned", "kv_a_proj_with_mqa.weight")):
        assert result.returncode == 1
        assert "differ in their weights" in result.stderr


def test_the_leader_lets_in_only_hosts_with_its_key_and_then_stops_listening(glim, monkeypatch):
    port = free_port()
    flags = [*SMALL, "-tp", 2, "--nnodes", 2, "--master-port", port]
    headless = ["--node-rank", 1, "--headless"]
    monkeypatch.setenv("GLIM_CLUSTER_KEY", "right")
    with glim.serve(FLASH, *flags, ready=r"more ranks at \S+ port (\d+)") as leader:
        with (
            socket.create_connection(("127.0.0.1", port)),
            socket.create_connection(("127.0.0.1", port), 10) as stranger,
        ):
            stranger.sendall(bytes(4096))
            wrong = [
                "env",
                "GLIM_CLUSTER_KEY=wrong",
                *glim.command,
                "serve",
                FLASH,
                "--device",
                "cpu",
                *flags,
                *headless,
            ]
            result = subprocess.run(
                [*map(str, wrong)], capture_output=True, text=True, timeout=30, check=False
            )
            assert (result.returncode, "differ in GLIM_CLUSTER_KEY" in result.stderr) == (1, True)
        with glim.serve(FLASH, *flags, *headless, ready=JOINING) as second:
            http_port = int(leader.wait_for_log(r"listening on http://127.0.0.1:(\d+)")[1])
            assert listening_ports([leader.process.pid, second.process.pid]) == {("127.0.0.1", http_port)}
            assert leader.stop() == second.process.wait(30) == 0


@pytest.mark.parametrize("key", [None, "", " \n"])
@pytest.mark.parametrize("role", [[], ["--node-rank", 1, "--headless"]])
def test_an_address_that_others_can_reach_needs_a_key(glim, monkeypatch, key, role):
    monkeypatch.delenv("GLIM_CLUSTER_KEY", raising=False)
    if key is not None:
        monkeypatch.setenv("GLIM_CLUSTER_KEY", key)
    flags = ["--port", 0, "-tp", 2, "--nnodes", 2, "--master-addr", "192.0.2.1", *role]
    result = isolated(glim).run("serve", FLASH, "--device", "cpu", *flags, timeout=20)
    assert result.returncode == 1
    assert "Set GLIM_CLUSTER_KEY" in result.stderr


@pytest.mark.parametrize("role", [[], ["--node-rank", 1, "--headless"]])
def test_a_host_name_that_resolves_to_loopback_is_refused_at_once(glim, monkeypatch, tmp_path, role):
    """Debian gives a machine's own name the address 127.0.1.1."""
    monkeypatch.setenv("GLIM_CLUSTER_KEY", "secret")
    (tmp_path / "hosts").write_text("127.0.0.1 localhost\n127.0.1.1 node-a\n")
    flags = ["--port", 0, "-tp", 2, "--nnodes", 2, "--master-addr", "node-a", *role]
    inside = isolated(glim, f"mount --bind {tmp_path}/hosts /etc/hosts")
    result = inside.run("serve", FLASH, "--device", "cpu", *flags, timeout=20)
    assert result.returncode == 1
    assert "node-a resolves to the loopback address 127.0.1.1" in result.stderr


def test_a_host_does_not_join_a_leader_that_lacks_the_key(glim, monkeypatch):
    monkeypatch.setenv("GLIM_CLUSTER_KEY", "secret")
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        flags = ["-tp", 2, "--nnodes", 2, "--master-port", listener.getsockname()[1], "--node-rank", 1]
        joining = pool.submit(glim.run, "serve", FLASH, "--device", "cpu", *flags, "--headless", timeout=30)
        listener.accept()[0].close()  # A handshake that is cut off is tried again.
        with listener.accept()[0] as host:
            challenge = os.urandom(16)
            host.sendall(challenge)
            hello = host.recv(128, socket.MSG_WAITALL)
            assert hello[:32] == hmac.digest(b"secret", challenge + hello[32:], "sha256")
            host.sendall(hmac.digest(b"a guess", hello[-16:] + bytes(256), "sha256") + bytes(256))
            assert "differ in GLIM_CLUSTER_KEY" in joining.result().stderr
