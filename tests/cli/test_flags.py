"""vLLM's flags: those that are honoured, ignored or refused, dotted keys, --config and the environment."""

import json
import re

import pytest

from support import TINY

FLASH = TINY / "tiny-flash"
SMALL = ["--max-model-len", 256, "--max-num-seqs", 2]
OFFLOADING = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}


def ask(server, **headers):
    request = {"prompt": "The capital of China is", "temperature": 0, "max_tokens": 8}
    return server.http.post("/v1/completions", json=request, headers=headers)


def notices(log):
    return [line for line in log.splitlines() if "vLLM's internals" in line]


@pytest.fixture
def refusal(glim):
    def run(*flags):
        result = glim.run("serve", "absent", *flags)
        assert result.returncode == 2, result.stderr
        return result.stderr

    return run


@pytest.fixture
def object_of(refusal):
    """The JSON that flags make, read back from the refusal of --watermark-config."""
    return lambda *flags: json.loads(re.search(r"--watermark-config (.*) is refused", refusal(*flags))[1])


@pytest.fixture
def config(tmp_path):
    def write(text):
        (tmp_path / "serve.yaml").write_text(text)
        return ["--config", tmp_path / "serve.yaml"]

    return write


def test_an_operators_command_starts_and_serves(glim):
    flags = ["--max-num-seqs", 1024, "--gpu-memory-utilization", 0.9, "--no-enable-prefix-caching"]
    flags += ["--disable-uvicorn-access-log", "--trust-remote-code"]
    flags += ["--compilation-config", '{"cudagraph_mode": "FULL_AND_PIECEWISE"}']
    with glim.serve(f"{FLASH}/", *flags, "--kv-cache-dtype", "fp8", "--block-size", 1) as server:
        reply = ask(server).json()
    assert (reply["model"], reply["choices"][0]["text"]) == (f"{FLASH}/", " Beijing.")
    [notice] = notices(server.log)
    assert notice.endswith("--trust-remote-code, --compilation-config, --block-size")


def test_a_recipe_for_one_device_is_accepted_with_one_notice(glim, monkeypatch):
    monkeypatch.setenv("VLLM_USE_DEEP_GEMM", "1")
    monkeypatch.setenv("ATOM_ANYTHING", "x")
    flags = ["-tp", 1, "-pp=1", "--data_parallel_size", 1, "--nnodes", 1, "--node-rank", 0, "--no-headless"]
    flags += ["--enable-auto-tool-choice", "--tool-call-parser", "glm47", "--reasoning-parser", "glm45"]
    flags += ["--chat-template-content-format=string", "--kv-cache-dtype", "fp8_e4m3", "--block-size", 512]
    flags += [
        "--tokenizer-mode",
        "glm5_next",
        "--no-enable-flashinfer-autotune",
        "--no-disable-hybrid",
        "-cc.mode=3",
    ]
    selectors = [f"--{name}-backend=x" for name in ["attention", "linear", "moe", "sparse-indexer-topk"]]
    with glim.serve(FLASH, *SMALL, *flags, *selectors) as server:
        assert ask(server).json()["choices"][0]["text"] == " Beijing."
    [notice] = notices(server.log)
    for words in [
        "--no-disable-hybrid-kv-cache-manager",
        "--compilation-config",
        "--moe-backend",
        "--kernels",
    ]:
        assert words in notice


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--speculative-config", '{"method":"eagle3"}'], "the method eagle3 is refused"),
        (["--speculative-config", '{"method":"mtp","model":"a/b"}'], "the model a/b is refused"),
        (["--speculative-config", '{"method":"mtp","num_speculative_tokens":16}'], "num_speculative_tokens"),
        (["--speculative-config", '{"method":"mtp","rejection_sample_method":"fly"}'], "standard or block"),
        (["--speculative-config", '{"method":"ngram","prompt_lookup_min":0}'], "prompt_lookup_min"),
        (["--speculative-config", '{"method":"mtp","draft_depth":4}'], "draft_depth is not"),
        (["--enable-lora"], "does not support LoRA"),
        (["--lora-modules", "a=b", "c=d"], "does not support LoRA"),
        (["--no-enable-auto-tool-choice"], "--no-enable-auto-tool-choice is refused"),
        (["--kv-cache-dtype", "fp8_e5m2"], "not 'fp8_e5m2'"),
        (["--tokenizer-mode", "mistral"], "not 'mistral'"),
        (["--block-size", "big"], "not 'big'"),
        (["--compilation-config", "{mode: 3}"], "--compilation-config: "),
        (["--default-chat-template-kwargs", "[]"], "--default-chat-template-kwargs: "),
        (["--allowed-origins", "[1]"], "array of one or more strings"),
        (["--api-key", ""], "cannot take an empty value"),
        (["--no-enable-prefix-cashing"], "did you mean --no-enable-prefix-caching?"),
        (["--no-port"], "unknown option --no-port"),
        (["--no-enable"], "could be any of --no-enable-"),
        (["-xyz"], "unknown option -xyz"),
        (["-"], "unknown option -"),
        (["--port.a", 1], "--port takes no dotted keys"),
        (["--compilation-config.a..b", 1], "'a..b' is not a path of keys"),
        (["--compilation-config.+", 1], "'+' is not a path of keys"),
        (["--compilation-config" + ".a" * 5000, 1], "--compilation-config: 'a.a.a"),
    ],
)
def test_what_is_not_built_or_not_valid_is_refused_by_name(refusal, flags, words):
    assert words in refusal(*flags)


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ({"kv_connector": "LMCacheConnectorV1", "kv_role": "kv_both"}, "LMCacheConnectorV1 is refused"),
        ({"kv_connector": "NixlConnector"}, "kv_role must be"),
        (
            {"kv_connector": "MooncakeConnector", "kv_role": "kv_both", "kv_ip": "0.0.0.0"},
            "one numeric address",
        ),
        (
            {
                "kv_connector": "MoRIIOConnector",
                "kv_role": "kv_both",
                "kv_connector_extra_config": {"allowed_peers": ["a"]},
            },
            "allowed_peers: 'a'",
        ),
        ({"kv_role": "kv_both"}, "kv_connector"),
        (OFFLOADING, "cpu_bytes_to_use"),
        (OFFLOADING | {"kv_role": "kv_consumer"}, "kv_role must be kv_both"),
        (OFFLOADING | {"kv_load_failure_policy": "retry"}, "recompute or fail"),
        (OFFLOADING | {"kv_rank": 0}, "kv_rank is not supported"),
        (OFFLOADING | {"kv_connector_extra_config": {"cpu_bytes_to_use": -1}}, "cpu_bytes_to_use"),
        (
            OFFLOADING
            | {"kv_connector_extra_config": {"cpu_bytes_to_use": 1, "secondary_tiers": [{"type": "obj"}]}},
            "secondary_tiers",
        ),
    ],
)
def test_of_the_connectors_only_offloading_is_accepted(refusal, value, words):
    assert words in refusal("--kv-transfer-config", json.dumps(value))


def test_the_offloading_connector_sizes_the_host_tier(glim):
    flags = ["--kv-transfer-config.kv_connector", "OffloadingConnector"]
    flags += ["--kv-transfer-config.kv_connector_extra_config.cpu_bytes_to_use", "64m"]
    with glim.serve(FLASH, *SMALL, *flags) as server:
        size = float(re.search(r"on the host +([\d.]+) MB", server.log)[1])
    assert 62 < size <= 64


@pytest.mark.parametrize(("flags", "key"), [([], "from-variable"), (["--api-key", "a", "b"], "b")])
def test_a_key_in_the_environment_locks_the_server_unless_the_flag_is_given(glim, monkeypatch, flags, key):
    monkeypatch.setenv("VLLM_API_KEY", "from-variable")
    with glim.serve(FLASH, *SMALL, *flags) as server:
        opens = [
            x for x in ["from-variable", "b", "c"] if ask(server, Authorization=f"Bearer {x}").is_success
        ]
    assert opens == [key]


def test_allowed_origins_may_be_a_json_array(glim):
    origins = ["http://a.test", "http://b.test"]
    with glim.serve(FLASH, *SMALL, "--allowed-origins", json.dumps(origins)) as server:
        replies = [ask(server, Origin=origin) for origin in [*origins, "http://c.test"]]
    assert [reply.headers.get("Access-Control-Allow-Origin") for reply in replies] == [*origins, None]


def test_dotted_keys_build_an_object(object_of):
    flags = ["--watermark_config.draft_model", "a_b", "--watermark-config.n=5", "--watermark-c.size", "2K"]
    flags += ["--watermark-config.a.b", '{"c": null}', "--watermark-config.a.d", "-1.5"]
    flags += ["--watermark-config.list+", "x,y", "--watermark-config.list+=z=1"]
    expected = {"draft_model": "a_b", "n": 5, "size": 2048, "a": {"b": {"c": None}, "d": -1.5}}
    assert object_of(*flags) == expected | {"list": ["x", "y", "z=1"]}


def test_dotted_keys_replace_a_whole_value_on_either_side(object_of):
    whole, dotted = ["--watermark-config", '{"a": 1}'], ["--watermark-config.b", 2]
    assert object_of(*whole, *dotted) == object_of(*dotted, *whole) == {"b": 2}


def test_the_command_line_overrides_the_config_file(glim, config):
    flags = config(f"""
        model: nowhere
        port: 1
        served_model_name: [1.10, "two words"]
        max-model-len: 1K
        max-num-seqs: 1
        trust-remote-code: false
        enable-prefix-caching: no
        no-enable-flashinfer-autotune: true
        revision:
        allowed-media-domains: []
        chat-template: {FLASH}/chat_template.jinja
        """)
    with glim.serve(FLASH, "--max-model-len", 300, *flags) as server:
        models = server.http.get("/v1/models").json()["data"]
    assert [(model["id"], model["max_model_len"]) for model in models] == [("1.10", 300), ("two words", 300)]
    assert notices(server.log)[0].endswith("--no-trust-remote-code, --no-enable-flashinfer-autotune")
    assert "more than once" not in server.log


def test_a_config_file_and_a_template_may_be_saved_on_windows(glim, tmp_path):
    folder = tmp_path / "My Files"
    folder.mkdir()
    for name, text in [
        ("chat template.jinja", "{% for m in messages %}\n{{ m.content }}\n{% endfor %}\n"),
        ("serve.yaml", f"served-model-name: tiny\nchat-template: {folder}/chat template.jinja\n"),
    ]:
        (folder / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    with glim.serve(FLASH, *SMALL, "--config", folder / "serve.yaml") as server:
        tokens = server.post("/tokenize", model="tiny", messages=[{"role": "user", "content": "Hi"}])[
            "tokens"
        ]
        assert server.post("/detokenize", tokens=tokens)["prompt"] == "Hi\n"


def test_the_config_file_may_name_the_model(glim, config, tmp_path):
    result = glim.run("serve", *config(f"model: {tmp_path}/absent\nport: 0"))
    assert (result.returncode, f"{tmp_path}/absent" in result.stderr) == (1, True)


def test_a_map_in_the_config_file_becomes_json(object_of, config):
    yaml = pytest.importorskip("yaml")
    text = 'watermark-config: {a: &x [1, 2.5, "3", true, Off, ~, "no"], b: {c: 茶 "x", d: *x}, e: null}'
    assert object_of(*config(text)) == yaml.safe_load(text)["watermark-config"]
    assert object_of(*config("watermark-config.n: 5\nwatermark-config.l+: [a, b]")) == {
        "n": 5,
        "l": ["a", "b"],
    }


@pytest.mark.parametrize(
    "scalar", "0 1 -1 +2 1.0 .5 2. -0.25 1_048_576 1.5e+3 1.2.3 2024x - _ yes '1'".split()
)
def test_a_nested_scalar_has_the_type_that_vllms_yaml_reader_gives_it(object_of, config, scalar):
    yaml = pytest.importorskip("yaml")
    text = f"watermark-config: {{a: [{scalar}]}}"
    assert repr(object_of(*config(text))) == repr(yaml.safe_load(text)["watermark-config"])


def test_keys_on_the_command_line_are_added_to_those_of_the_config_file(object_of, refusal, config):
    dotted = config("watermark-config.a.x: 1\nwatermark-config.a.y: 2\nwatermark-config.b: 3")
    assert object_of(*dotted, "--watermark-config.a.y", 5) == {"a": {"x": 1, "y": 5}, "b": 3}
    assert object_of(*dotted, "--watermark-config", '{"c": 4}') == {"c": 4}
    whole = config("speculative-config: {method: eagle3}")
    assert "the method eagle3 is refused" in refusal(*whole, "--spec-tokens", 1)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("hf-overrides: &x {a: 1}\nadditional-config: {<<: *x}", "line 2: merge keys"),
        ("port: 1\nmax-modle-len: 5", "serve.yaml: line 2: unknown option --max-modle-len; did you mean"),
        ("port: [1, 2]", "--port takes one value, not 2"),
        ("enforce-eager: maybe", "true or false, not 'maybe'"),
        ("runner: pooling", "--runner pooling is refused"),
        ("config: other.yaml", "cannot name another"),
        ("- port", "must be a map"),
        ("port: 1\n---\nport: 2", "more than one document"),
        ("port: 1\nhost: [", "serve.yaml: line 3"),
        ('host: "a\\0b"', "NUL"),
        ("compilation-config: &x {a: *x}", "too deep or too large"),
        ("compilation-config.a: [1, 2]", "needs a '+'"),
    ],
)
def test_a_bad_config_file_is_explained(refusal, config, text, words):
    assert words in refusal(*config(text))


def test_a_missing_config_file_is_named(refusal, tmp_path):
    assert f"{tmp_path}/none.yaml" in refusal("--config", tmp_path / "none.yaml")


@pytest.mark.parametrize(
    ("level", "warns"), [("debug", True), ("WARNING", True), ("ERROR", False), ("loud", True)]
)
def test_the_logging_level(glim, monkeypatch, tmp_path, level, warns):
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", level)
    log = glim.run("serve", tmp_path, "--port", 0, "--trust-remote-code").stderr
    assert ("glim: error:" in log, bool(notices(log)), "VLLM_LOGGING_LEVEL" in log) == (
        True,
        warns,
        level == "loud",
    )


@pytest.mark.parametrize(
    ("choice", "words"),
    [
        ("attend=flash", "forcing 'attend=flash': "),
        ("cpu,atend=cpu", "there is no operation 'atend'; there are embed, "),
        ("hopper", "has no kernel or tier 'hopper'; it has cpu/reference"),
        ("cpu,", "no kernel or tier ''"),
    ],
)
def test_an_unknown_kernel_is_refused_with_those_that_exist(glim, choice, words):
    result = glim.run("serve", FLASH, "--port", 0, "--device", "cpu", "--kernels", choice)
    assert (result.returncode, words in result.stderr) == (1, True), result.stderr
