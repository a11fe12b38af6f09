"""Every flag of `vllm serve` is known, in each form that vLLM's parser takes, and operators' commands are accepted."""

import ast
import json
import re
import shlex
from collections import Counter

import pytest

from support import vllm_source


@pytest.fixture(scope="module")
def manual(glim):
    """The sections of the page of flags, by their titles."""
    parts = re.split(r"^## (.*)\n", glim.run("manual", "markdown").stdout, flags=re.M)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


@pytest.fixture(scope="module")
def known(manual):
    """A list of (name, short name, role) for the flags that `glim serve` knows."""
    flag = r"`--([\w-]+)[^`]*`(?:, `-(\w+)`)?"
    rows = [(*found, "ignored") for found in re.findall(flag, manual["Ignored"])]
    rows += [(*found, "refused") for found in re.findall(rf"^\|{flag}", manual["Refused"], re.M)]
    return rows + [
        (*found, "honoured") for found in re.findall(rf"^\|{flag}\|serve\b", "".join(manual.values()), re.M)
    ]


@pytest.fixture
def parse(glim):
    """Reads a command line and starts nothing."""
    return lambda *flags: glim.run("serve", "--help=all", *flags)


def test_no_flag_has_two_meanings(known):
    names = Counter(name for name, _, _ in known) + Counter(f"-{short}" for _, short, _ in known if short)
    assert len(names) > 300
    assert [name for name, count in names.items() if count > 1] == []


def test_the_differing_defaults_name_real_flags(manual, known):
    listed = re.findall(r"^\|`--([\w-]+)`", manual["Defaults that differ from vLLM's"], re.M)
    assert "host" in listed
    assert set(listed) <= {name for name, _, _ in known}


# ---- Against the real package ----

SAMPLES = {"switch": [], "optional": [], "value": ["1"], "list": ["1", "2"], "object": ["{}"]}
# vLLM declares these as lists, and then changes them to take one word.
ONE_WORD = {"middleware", "allowed-methods", "allowed-headers"}
# These are ignored only for some values, since others would change the answer or how glim is started.
HARMLESS_VALUES = {"tokenizer-mode": ["auto"], "distributed-executor-backend": ["mp"]}


@pytest.fixture(scope="module")
def vllm_flags(tmp_path_factory):
    flags = vllm_source.read_flags(vllm_source.find_source(tmp_path_factory.mktemp("vllm")))
    assert len(flags) > 300
    return flags


def literal_default(flag):
    """The flag's default as it would be typed, or None if it has none or the source computes it."""
    try:
        value = ast.literal_eval(re.sub(r"Field\(default=([^,)]*).*", r"\1", flag.default))
    except (ValueError, SyntaxError):
        return None
    return None if value in (None, "") else value


@pytest.mark.extended
def test_every_flag_of_vllm_is_known_with_its_short_name(vllm_flags, known):
    shorts = {name: short for name, short, _ in known}
    assert [name for name in vllm_flags if name not in shorts] == []
    assert [flag.name for flag in vllm_flags.values() if flag.short and flag.short != shorts[flag.name]] == []


@pytest.mark.extended
def test_every_flag_takes_as_many_words_as_in_vllm(vllm_flags, known, parse):
    """The model comes first, so a word that a flag leaves behind is an error of its own."""
    roles = {name: role for name, _, role in known}
    for flag in vllm_flags.values():
        if flag.name in ("model", "config"):
            continue
        words = ["1"] if flag.name in ONE_WORD else HARMLESS_VALUES.get(flag.name, SAMPLES[flag.form])
        for name in [flag.name, f"no-{flag.name}"] if flag.form == "switch" else [flag.name]:
            result = parse("model", f"--{name}", *words)
            assert not re.search(
                "unknown option|unexpected argument|needs a value|could be any", result.stderr
            ), flag
            if roles[flag.name] == "ignored":
                assert result.returncode == 0, result.stderr


@pytest.mark.extended
def test_vllms_defaults_are_accepted_and_those_that_differ_are_listed(vllm_flags, manual, parse):
    differing = re.findall(r"^\|`--([\w-]+)`", manual["Defaults that differ from vLLM's"], re.M)
    own = dict(re.findall(r"^\|`--([\w-]+).*?`\|serve[^|]*\|([^|]+)\|", "".join(manual.values()), re.M))
    for flag in vllm_flags.values():
        default = literal_default(flag)
        if default is None or flag.name in differing:
            continue
        words = (
            [f"--{'' if default else 'no-'}{flag.name}"]
            if flag.form == "switch"
            else [f"--{flag.name}={default}"]
        )
        result = parse(*words)
        assert result.returncode == 0, result.stderr
        assert own.get(flag.name, str(default)) == str(default), flag.name


# ---- Spellings ----


@pytest.mark.parametrize(
    ("flags", "noticed"),
    [
        ("-O3", "--optimization-level"),
        ("-O 2", "--optimization-level"),
        ("-O=1", "--optimization-level"),
        ("--disable-chunked-prefill", "--no-enable-chunked-prefill"),
        ("--no-disable-chunked-prefill", "--enable-chunked-prefill"),
        ("--enable_hybrid_kv_cache_manager", "--no-disable-hybrid-kv-cache-manager"),
        ("--disable-log-requests", "--no-enable-log-requests"),
        ("--cudagraph-capture-sizes 1 2 4 -asc 2", "--cudagraph-capture-sizes, --api-server-count"),
        ("-ac.mla_prefill_backend FLASH_ATTN", "--attention-config; use --kernels to choose glim's kernels"),
        ("--eplb-config '{\"window_size\": 1k}'", "--eplb-config"),
        ("--distributed-executor-backend mp", "--distributed-executor-backend"),
        (
            "--distributed-executor-backend ray",
            "--distributed-executor-backend; glim does not use Ray, so to span hosts, start it on each with --nnodes, --node-rank and --master-addr",
        ),
        ("--hf-token --all2all-b naive", "--all2all-backend"),
        ("--max-parallel-prefills auto", "--max-parallel-prefills"),
        ("--max-lora-rank 8 --disable-lora", "--max-lora-rank"),
    ],
)
def test_an_ignored_flag_is_named_in_one_notice(parse, flags, noticed):
    result = parse("model", *shlex.split(flags))
    [notice] = result.stderr.splitlines()
    assert (result.returncode, notice.split("internals: ")[1]) == (0, noticed)


@pytest.mark.parametrize(
    "flags",
    [
        "--runner generate --convert none --logprobs-mode raw_logprobs --no-enable-sleep-mode -pcp 1 -dpb mp",
        "--quantization None --kv-transfer-config None --watermark-config '' --num-gpu-blocks-override None",
        "--max-model-len AUTO --kv-cache-memory 1T --dtype float --load-format fastsafetensors",
        "--allowed-methods '[\"*\"]' --kv-cache-dtype fp8_ds_mla --kv-cache-dtype-skip-layers sliding_window",
        "-n2 -r 1 -tp 2 --headless --device-ids 3 --device-memory-utilization 0.5",
        "--spec-method mtp --spec-tokens 3",
        "--max-model-len 131_072 -q fp8_per_channel --kv-cache-memory-bytes 7.5GiB --exclude-tools-when-tool-choice-none",
    ],
)
def test_a_value_that_describes_what_glim_does_is_accepted_in_silence(parse, flags):
    result = parse("model", *shlex.split(flags))
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--runner pooling", "--runner pooling is refused: glim only generates text"),
        ("--enable-sleep-mode", "restart it with the new checkpoint"),
        ("--disable-auto-tool-choice", "--tool-call-parser none"),
        ("--max-num-queued-reqs 10", "use --max-num-queued-seqs"),
        ("--kv-cache-dtype-skip-layers sliding_window 3", "--kv-cache-dtype-skip-layers 3 is refused"),
        ("--kv-offloading-backend lmcache", "its own disk cache"),
        ("--kv-transfer-config.kv_connector LMCacheMPConnector", "its own disk cache"),
        ("--structured-outputs-config.disable_any_whitespace true", "disable_any_whitespace is refused"),
        ("--reasoning-config.reasoning_end_str '</t>'", "reasoning_end_str must be </think>"),
        ("--media-io-kwargs.image.rgba_background_color '[0,0,0]'", "the key image is not supported"),
        ("--mm-processor-kwargs.max_pixels 1M", "max_image_tokens"),
        ("--max-logprobs 21", "from 0 to 20"),
        ("--device-memory-utilization 2", "--gpu-memory-utilization takes a number"),
        ('-sc \'{"method": "mtp"}\' --spec-tokens 99', "num_speculative_tokens"),
        ("--distributed-executor-backend external_launcher", "takes mp|uni|ray"),
        ("--kv-cache-memory-bytes 0.5", "a size such as 12G"),
        ("--kv-cache-memory-bytes 12X", "a size such as 12G"),
        ("--max-model-len 1__0", "not '1__0'"),
        (
            "--spec-method mtp -sc.rejection_sample_method synthetic -sc.synthetic_acceptance_length 3",
            "would sample",
        ),
        ("--port None", "not 'None'"),
        ("--watermark-config.a '\"1k\"' --watermark-config.b 1k", '{"a":"1k","b":1000}'),
        ("--enable-sleep-mod3", "did you mean --enable-sleep-mode?"),
    ],
)
def test_a_refusal_gives_the_reason_or_the_alternative(parse, flags, words):
    result = parse("model", *shlex.split(flags))
    assert (result.returncode, words in result.stderr) == (2, True), result.stderr


# ---- Commands like the published ones ----


def connector(name, role="kv_both", **extra):
    return {"kv_connector": name, "kv_role": role, "kv_connector_extra_config": extra}


def as_flag(name, value):
    return f" --{name} {shlex.quote(json.dumps(value))}"


def transfer(config):
    return as_flag("kv_transfer_config", config)


def drafter(method, count, **extra):
    return as_flag("speculative-config", {"method": method, "num_speculative_tokens": count, **extra})


PARSERS = " --enable-auto-tool-choice --reasoning-parser glm45 --tool-call-parser glm47"
DISK_TIER = connector(
    "OffloadingConnector",
    spec_name="TieringOffloadingSpec",
    cpu_bytes_to_use=1 << 35,
    blocks_per_chunk=2,
    eviction_policy="lru",
    secondary_tiers=[{"type": "fs", "root_dir": "kv/cache", "n_read_threads": 8, "n_write_threads": 8}],
)
WIDE_EP = (
    "-ep -tp 1 -dp 16 --data-parallel-size-local 8 --data-parallel-start-rank 8 --data-parallel-address leader.test"
    " --data-parallel-rpc-port 7000 --data-parallel-multi-port-external-lb --data-parallel-supervisor-port=8100"
    " --all2all-backend deepep_low_latency --moe-backend deep_gemm --max-model-len auto --trust-remote-code"
)
SPARK = (
    "--host 0.0.0.0 --tensor-parallel-size 2 --nnodes 2 --node-rank 1 --headless --master-addr 192.0.2.1"
    " --master-port 29600 --distributed-executor-backend mp --gpu-memory-utilization 0.86 --block-size 2304"
)
COMMANDS = {
    "one host": "-tp 8 --tokenizer-mode glm5_next --no-enable-flashinfer-autotune"
    + PARSERS
    + drafter("mtp", 5),
    "drafter on a prefill server": drafter(
        "mtp", 3, prefill_skip_draft_verification=True, draft_load_config={}
    )
    + transfer(connector("NixlPullConnector", "kv_producer")),
    "tuned host cache": transfer(
        connector("OffloadingConnector", cpu_bytes_to_use=1 << 30, store_threshold=2) | {"engine_id": "a"}
    ),
    "headless by its count of API servers": "-tp 2 --nnodes 2 --node-rank 1 --api-server-count 0",
    "quoted numbers and switches": drafter("mtp", "3")
    + transfer(connector("OffloadingConnector", cpu_bytes_to_use="1073741824"))
    + " --kv-events-config.enable_kv_cache_events True"
    + as_flag("limit-mm-per-prompt", {"image": "0"}),
    "tuned drafter": drafter(
        "mtp", 3, model="org/model", moe_backend="triton", num_speculative_tokens_per_batch_size=[[1, 8, 3]]
    ),
    "draft model": drafter(
        "dspark",
        8,
        model="org/draft",
        revision="v2",
        draft_sample_method="probabilistic",
        rejection_sample_method="block",
    ),
    "prompt lookup": drafter("ngram_gpu", 15, prompt_lookup_min=2, prompt_lookup_max=10),
    "amd": "-tp 4 --attention-backend ROCM_AITER_MLA_SPARSE --linear-backend aiter --sparse-indexer-topk-backend aiter",
    "hybrid head": "-ep -dp 8 -dpl 4 -dpa 192.0.2.1 --data-parallel-hybrid-lb",
    "hybrid worker": "-ep -dp 8 -dpl 4 -dpa 192.0.2.1 --data-parallel-hybrid-lb --data-parallel-start-rank 4",
    "a replica on each host": "-tp 8 -dp 3 -dpl 1 -dpa 192.0.2.1 -dpr 2",
    "host cache": transfer(
        connector("SimpleCPUOffloadConnector", cpu_bytes_to_use_per_rank=1 << 30, lazy_offload=False)
    ),
    "disk cache": transfer(DISK_TIER),
    "wide prefill": WIDE_EP
    + transfer(connector("MultiConnector", connectors=[connector("NixlConnector"), DISK_TIER])),
    "wide decode": WIDE_EP
    + " --kv-cache-memory-bytes=20000000000 --enable-dbo --enable-eplb"
    + as_flag("profiler-config", {"profiler": "torch"})
    + transfer(connector("NixlConnector", "kv_consumer")),
    "spark flash": SPARK
    + " --kv-cache-memory 9G --kv-cache-dtype fp8_ds_mla --mamba-cache-mode align --load-format b12x"
    " --quantization modelopt_mixed --skip-mm-profiling --mm-processor-cache-gb 1 --mm-encoder-tp-mode data"
    " --kda-prefill-backend flashkda --mamba-ssm-cache-dtype float32 --generation-config vllm"
    + as_flag("mm-processor-kwargs", {"max_image_tokens": 2048})
    + as_flag("limit-mm-per-prompt", {"image": 4, "video": 1})
    + as_flag("media-io-kwargs", {"video": {"num_frames": 8}}),
    "pipeline": "-tp 8 -pp 2 --nnodes 2 --node-rank 0 --master-addr 192.0.2.1"
    + drafter("dspark", 8, model="org/draft"),
    "wide with events": WIDE_EP
    + " --block-size 64 --disable-access-log-for-endpoints=/health,/metrics"
    + as_flag(
        "kv-events-config", {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": "tcp://*:6000"}
    ),
    "spark with a draft model": SPARK
    + " -dcp 2 --dcp-comm-backend a2a -cc.pass_config.fuse_allreduce_rms=True"
    + drafter(
        "dflash",
        7,
        model="/draft",
        draft_sample_method="probabilistic",
        rejection_sample_method="probabilistic",
    ),
    "spark full": SPARK
    + " --load-format instanttensor --long-prefill-token-threshold 1024 --async-scheduling"
    " --dcp-kv-cache-interleave-size 1" + as_flag("hf-overrides", {"index_topk_pattern": "FFFSSS"}) + PARSERS,
}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_like_a_published_one_is_accepted(parse, name):
    result = parse("org/model", *shlex.split(COMMANDS[name]))
    assert result.returncode == 0, result.stderr


# ---- Where glim would surprise an operator ----


@pytest.mark.parametrize(
    ("flags", "variables", "warns"),
    [
        (WIDE_EP, {}, True),
        ("-tp 2 --nnodes 2 --master-addr 192.0.2.1", {}, True),
        (transfer(connector("NixlConnector")), {"VLLM_NIXL_SIDE_CHANNEL_HOST": "192.0.2.1"}, True),
        (transfer(connector("NixlConnector")), {}, False),
        (WIDE_EP, {"GLIM_HOST": "0.0.0.0"}, False),
        (WIDE_EP + " --host 127.0.0.1", {}, False),
        ("-tp 2 --nnodes 2 --master-addr 192.0.2.1 --node-rank 1 --headless", {}, False),
        ("-tp 2 --nnodes 2", {}, False),
    ],
)
def test_a_command_for_several_machines_is_told_that_glim_listens_on_loopback(
    parse, monkeypatch, flags, variables, warns
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    result = parse("model", *shlex.split(flags))
    assert (result.returncode, "GLIM_HOST=0.0.0.0" in result.stderr) == (0, warns)


@pytest.mark.parametrize(
    "flags", ["--kv-events-config.enable_kv_cache_events true", "--num-gpu-blocks-override 9"]
)
def test_a_block_size_that_matters_is_not_passed_over(parse, flags):
    warns = ["blocks of 64" in parse("model", *flags.split(), "--block-size", n).stderr for n in (16, 64)]
    assert warns == [True, False]
