"""What guards a deployment on hardware that glim has never run on: the self-test of a layout, and the check that
ranks agree."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support.layouts import JOINING, free_port, rank_flags
from support.model_configs import dense
from support.random_model import write_random_model


def differences(stdout):
    return [float(x) for x in re.findall(r"([\d.]+) in (?:prefill|decode)", stdout)]


@pytest.mark.heavy
@pytest.mark.parametrize("layout", ["tp2-pp2", pytest.param("tp2-dp2-ep-dcp2", marks=pytest.mark.extended)])
def test_the_selftest_times_every_link_and_compares_the_layout_with_one_rank(
    glim, monkeypatch, tmp_path, layout
):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    result = glim.run("selftest", "--device", glim.device, *rank_flags(glim, layout))
    assert result.returncode == 0, result.stderr
    timed = set(re.findall(r"^(-\w+ [\w-]+) +[\d.]+ us", result.stdout, re.M))
    groups = ["-tp"] if "pp" in layout else ["-tp", "-ep"]
    kinds = ["all-reduce", "reduce-scatter", "all-gather", "all-to-all"]
    assert timed - {"-pp send"} == {
        "-tp one-shot",
        *(f"{group} {kind}" for group in groups for kind in kinds),
    }
    assert ("-pp send" in timed) == ("pp" in layout)
    assert len(differences(result.stdout)) == (2 if "pp" in layout else 4)
    assert max(differences(result.stdout)) > 0, "tensor parallelism rounds differently from one rank"
    assert list(tmp_path.iterdir()) == []


@pytest.mark.extended
def test_the_selftest_spans_hosts(glim):
    flags = [
        "--device",
        glim.device,
        *rank_flags(glim, "pp2", 2),
        "--nnodes",
        2,
        "--master-port",
        free_port(),
    ]
    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(glim.run, "selftest", *flags, "--node-rank", 1, "--headless")
        first = glim.run("selftest", *flags)
    assert (first.returncode, second.result().returncode) == (0, 0), first.stderr
    assert first.stdout.endswith("Passed\n")


def test_ranks_that_sample_different_tokens_stop_the_server(glim, tmp_path):
    """The vocabulary is odd, so each rank has the whole LM head. The second host's has two rows that would always
    win, in a place that the weights' fingerprint does not sample."""
    if glim.device != "cpu":
        pytest.skip("the check runs on the host")
    sizes = {"hidden_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    config = dense("Qwen3", sizes | {"vocab_size": 40001, "tie_word_embeddings": False})
    for name in ("sound", "faulty"):
        (tmp_path / name).mkdir()
        write_random_model(tmp_path / name, config)
    (shard,) = (x for x in (tmp_path / "faulty").glob("*.safetensors") if b'"lm_head' in x.read_bytes())
    data = bytearray(shard.read_bytes())
    header_end = 8 + int.from_bytes(data[:8], "little")
    head = json.loads(data[8:header_end])["lm_head.weight"]
    assert head["dtype"] == "BF16"
    rows = np.frombuffer(data, np.uint16, 42 * 96, header_end + head["data_offsets"][0]).reshape(-1, 96)
    rows[40], rows[41] = 0x4700, 0xC700  # 32768 and its negative
    shard.write_bytes(data)

    flags = [
        "--skip-tokenizer-init",
        "--max-model-len",
        64,
        "-tp",
        2,
        "--nnodes",
        2,
        "--master-port",
        free_port(),
    ]
    with (
        glim.serve(
            tmp_path / "faulty", *flags, "--node-rank", 1, "--headless", ready=JOINING, exit_status=None
        ),
        glim.serve(tmp_path / "sound", *flags, exit_status=None) as leader,
    ):
        reply = leader.http.post(
            "/v1/completions", json={"prompt": [5, 6, 7], "max_tokens": 8, "temperature": 0}
        )
        assert reply.status_code in (500, 503)
        assert "ranks 0 and 1 have sampled different tokens" in reply.text
