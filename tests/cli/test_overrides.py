"""The flags that change what a checkpoint says: its config, sampling defaults and tokenizer, and the cache's size."""

import json
import re
import shutil

import pytest

from support import TINY
from support.hub import MODEL, MockHub
from support.images import encoded, image_part, random_image
from support.tools import CHAT_TOOLS, user

FLASH, DSA = TINY / "tiny-flash", TINY / "tiny-dsa"
SMALL = ["--max-model-len", 256, "--max-num-seqs", 2]
PROMPT = "What is 59+63? The capital of China is Beijing. " * 4


def copy_with(model, folder, **files):
    """A copy of the model, in which each named JSON file has been passed through a function."""
    folder.mkdir()
    for file in model.iterdir():
        if edit := files.get(file.stem):
            (folder / file.name).write_text(json.dumps(edit(json.loads(file.read_text()))))
        else:
            (folder / file.name).symlink_to(file)
    return folder


def scores(glim, model, *flags):
    with glim.serve(model, *SMALL, *flags) as server:
        reply = server.post("/v1/completions", prompt=PROMPT, max_tokens=0, echo=True, logprobs=0)
    return reply["choices"][0]["logprobs"]["token_logprobs"]


def sample(server, **fields):
    request = {"prompt": "The", "max_tokens": 12, "seed": 3, "ignore_eos": True, "return_token_ids": True}
    return server.post("/v1/completions", **request | fields)["choices"][0]["token_ids"]


def test_hf_overrides_equal_an_edit_of_the_config(glim, tmp_path):
    def edit(config):
        return config | {"text_config": config["text_config"] | {"index_topk": 8, "rms_norm_eps": 0.01}}

    edited = scores(glim, copy_with(FLASH, tmp_path / "edited", config=edit))
    overrides = {"index_topk": 8, "text_config": {"rms_norm_eps": 0.01}}
    assert scores(glim, FLASH, "--hf-overrides", json.dumps(overrides)) == edited != scores(glim, FLASH)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--hf-overrides.index_topk", 0], "with --hf-overrides: 'index_topk'"),
        # The checkpoint's indexer_types would hide the pattern.
        (["--hf-overrides.index_topk_pattern", "F"], "index_topk_pattern must have an F or an S"),
        (["--override-generation-config.top_p", 2], "--override-generation-config: 'top_p'"),
        (["--generation-config", "absent"], "absent/generation_config.json"),
        (["--tokenizer", "absent"], "--tokenizer absent is neither a folder nor a Hub id"),
        (
            ["--kv-cache-memory", "1k"],
            "--kv-cache-memory-bytes is 1000, but one sequence of 256 tokens needs",
        ),
        (["--kv-cache-memory", "900T"], "--kv-cache-memory-bytes asks for"),
    ],
)
def test_a_bad_override_stops_start_up(glim, flags, words):
    result = glim.run("serve", DSA, "--port", 0, "--device", glim.device, *SMALL, *flags)
    assert (result.returncode, words in result.stderr) == (1, True), result.stderr


def test_the_sampling_defaults_come_from_where_the_flags_say(glim, tmp_path):
    hot = {"temperature": 50, "top_k": 3}
    model = copy_with(FLASH, tmp_path / "model", generation_config=lambda config: config | hot)
    (tmp_path / "generation_config.json").write_text('{"temperature": 9, "max_new_tokens": 5}')
    with glim.serve(
        model, *SMALL, "--override-generation-config", '{"top_k": 40, "frequency_penalty": 2}'
    ) as server:
        assert sample(server) == sample(server, temperature=50, top_k=40, frequency_penalty=2)
        assert sample(server) != sample(server, top_k=3)
    with glim.serve(model, *SMALL, "--generation-config", "vllm") as server:
        assert sample(server) == sample(server, temperature=1, top_k=0, top_p=1) != sample(server, **hot)
        reply = server.post(
            "/v1/chat/completions", messages=[{"role": "user", "content": "What is 59+63?"}], temperature=0
        )
        assert reply["choices"][0]["finish_reason"] == "stop"
    with glim.serve(model, *SMALL, "--generation-config", tmp_path) as server:
        assert sample(server) == sample(server, temperature=9, top_k=0, top_p=1) != sample(server, **hot)
        assert (len(sample(server)), len(sample(server, max_tokens=2))) == (5, 2)


@pytest.mark.parametrize("from_hub", [False, True])
def test_the_tokenizer_and_its_template_may_come_from_elsewhere(glim, tmp_path, monkeypatch, from_hub):
    model, folder = copy_with(FLASH, tmp_path / "model"), tmp_path / "tokenizer"
    folder.mkdir()
    shutil.move(model / "tokenizer.json", folder)
    (folder / "chat_template.jinja").write_text("Other: {{ messages[0].content }}")
    with MockHub({file.name: file.read_bytes() for file in folder.iterdir()}) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        flags = (
            [MODEL, "--download-dir", tmp_path / "cache", "--hf-token", "secret"] if from_hub else [folder]
        )
        with glim.serve(model, *SMALL, "--tokenizer", *flags) as server:
            tokens = server.post("/tokenize", messages=[{"role": "user", "content": "Hi"}])["tokens"]
            assert server.post("/detokenize", tokens=tokens)["prompt"] == "Other: Hi"
        assert set(hub.tokens) == ({"Bearer secret"} if from_hub else set())


@pytest.fixture(scope="module")
def limited(glim):
    flags = ["--max-logprobs", 3, "--return-tokens-as-token-ids", "--enable-force-include-usage"]
    flags += ["--kv-cache-memory", "40m", "--mm-processor-kwargs.max_image_tokens", 20]
    with glim.serve(FLASH, *SMALL, *flags) as server:
        yield server


def test_the_cache_fills_the_memory_that_it_is_given(limited):
    sizes = re.findall(r"(?:slots|cache|snapshots) +([\d.]+) MB", limited.log)
    assert sum(map(float, sizes)) == pytest.approx(40, abs=0.4)


@pytest.mark.parametrize(("count", "status"), [(3, 200), (4, 400)])
def test_max_logprobs_limits_every_kind_of_request(limited, count, status):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True}
    for route, request in [
        ("completions", {"prompt": "Hi", "logprobs": count}),
        ("completions", {"prompt": "Hi", "prompt_logprobs": count}),
        ("completions", {"prompt": "Hi", "logprobs": 0, "logprob_token_ids": list(range(count))}),
        ("chat/completions", chat | {"top_logprobs": count}),
    ]:
        assert limited.http.post(f"/v1/{route}", json=request | {"max_tokens": 1}).status_code == status


def test_the_servers_defaults_for_token_names_and_usage(limited):
    events = limited.stream("/v1/completions", prompt="Hi", max_tokens=2, logprobs=0)
    assert all(event["usage"] for event in events)
    assert events[-1]["choices"] == []
    assert events[0]["choices"][0]["logprobs"]["tokens"][0].startswith("token_id:")


def test_mm_processor_kwargs_limit_an_images_tokens(limited):
    def count(*parts):
        messages = [{"role": "user", "content": [*parts, {"type": "text", "text": "Hi"}]}]
        return limited.post("/v1/chat/completions", messages=messages, max_tokens=1)["usage"]["prompt_tokens"]

    # Two markers surround the image's own tokens.
    assert 0 < count(image_part(encoded(random_image(400, 400)))) - count() - 2 <= 20


def test_tools_can_be_left_out_of_a_prompt_that_forbids_calls(glim):
    flags = ["--max-model-len", 512, "--max-num-seqs", 2, "--exclude-tools-when-tool-choice-none"]
    with glim.serve(TINY / "tiny-flash", *flags) as server:
        plain, forbidden, allowed = (
            server.post("/v1/chat/completions", messages=user("Hi"), max_tokens=1, **more)["usage"][
                "prompt_tokens"
            ]
            for more in ({}, {"tools": CHAT_TOOLS, "tool_choice": "none"}, {"tools": CHAT_TOOLS})
        )
    assert plain == forbidden < allowed


@pytest.mark.parametrize(("model", "warns"), [(FLASH, True), (DSA, False)])
def test_converting_what_an_fp8_checkpoint_left_in_bf16_is_announced(glim, model, warns):
    with glim.serve(model, *SMALL, "--quantization", "fp8") as server:
        assert ("which vLLM does not do" in server.log) == warns
