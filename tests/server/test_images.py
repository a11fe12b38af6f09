"""Images in requests to tiny-flash, which names the colour of a plain one."""

import base64
import http.server
import re
import struct
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import anthropic
import openai
import pytest
from PIL import Image

from support import TINY
from support.images import data_url, encoded, image_part, random_image
from support.paths import shared_path

FLASH = TINY / "tiny-flash"
SMALL = ["--max-model-len", 1024, "--max-num-seqs", 4, "--enable-prompt-tokens-details"]
QUESTION = {"type": "text", "text": "What colour is this?"}
IMAGE_TOKEN = 934


def user(content):
    return {"role": "user", "content": content}


def plain(colour, size=(64, 64), kind="PNG"):
    return encoded(Image.new("RGB", size, colour), kind)


def chat(server, *messages, **fields):
    body = {"messages": messages, "temperature": 0, "max_tokens": 40, "return_token_ids": True} | fields
    return server.post("/v1/chat/completions", **body)


def colour_of(server, source):
    answer = chat(server, user([image_part(source), QUESTION]))["choices"][0]["message"]["content"]
    return answer.removeprefix("The picture is ").removesuffix(".")


def error_message(server, *parts):
    reply = server.http.post(
        "/v1/chat/completions", json={"messages": [user([*parts, QUESTION])], "max_tokens": 1}
    )
    assert reply.status_code == 400, reply.text
    return reply.json()["error"]["message"]


def count_encoded(server):
    return float(
        re.search(r"^vllm:encoded_images_total\S* (\S+)$", server.http.get("/metrics").text, re.M)[1]
    )


def logprobs_after(server, *messages, **fields):
    reply = chat(server, *messages, max_tokens=1, logprobs=True, top_logprobs=5, **fields)
    best = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    return [x["logprob"] for x in best], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.fixture(scope="module")
def seeing(glim):
    exact = ["--dtype", "float32"] if glim.device == "cpu" else []
    with glim.serve(
        FLASH, *SMALL, *exact, "--allowed-media-domains", "127.0.0.1", "--limit-mm-per-prompt.image", 6
    ) as server:
        yield server


# ---- Answers ----


def test_every_dialect_sees(seeing):
    with openai.OpenAI(base_url=f"{seeing.url}/v1", api_key="none") as client:
        parts = [
            {"type": "input_image", "image_url": data_url(plain("red", kind="WEBP"))},
            QUESTION | {"type": "input_text"},
        ]
        assert (
            client.responses.create(model=str(FLASH), input=[user(parts)], temperature=0).output_text
            == "The picture is red."
        )
    with anthropic.Anthropic(base_url=seeing.url, api_key="none") as client:
        source = {
            "type": "base64",
            "media_type": "image/jpeg",
            "data": base64.b64encode(plain("blue", kind="JPEG")).decode(),
        }
        asked = {"model": str(FLASH), "messages": [user([{"type": "image", "source": source}, QUESTION])]}
        reply = client.messages.create(**asked, max_tokens=40, extra_body={"temperature": 0})
        assert reply.content[-1].text == "The picture is blue."
        assert client.messages.count_tokens(**asked).input_tokens == reply.usage.input_tokens


def test_the_first_frame_of_a_gif_is_seen(seeing):
    red, blue = (Image.new("RGB", (64, 64), colour) for colour in ("red", "blue"))
    assert colour_of(seeing, encoded(red, "GIF", save_all=True, append_images=[blue])) == "red"


def test_requests_that_differ_only_in_their_image_share_no_state_after_it(seeing, glim):
    before, after = (
        {"type": "text", "text": "1 2 3 4 5 6 7 8 9 " * 5},
        {"type": "text", "text": "9 8 7 " * 40},
    )
    picture = random_image(224, 224)
    altered = picture.copy()
    altered.putpixel((223, 223), tuple(255 - x for x in picture.getpixel((223, 223))))
    first, second = (user([before, image_part(encoded(x)), after]) for x in (picture, altered))
    ids = chat(seeing, first, max_tokens=1)["prompt_token_ids"]
    start = ids.index(IMAGE_TOKEN)
    assert 64 <= start and len(ids) > start + 64 + 128

    n_encoded = count_encoded(seeing)
    assert logprobs_after(seeing, second)[1] <= start
    assert count_encoded(seeing) == n_encoded + 1
    (warm, n_cached), (cold, _) = (
        logprobs_after(seeing, first),
        logprobs_after(seeing, first, cache_salt="cold"),
    )
    assert n_cached > start + 64
    assert warm == pytest.approx(cold, abs=0.001 if glim.device == "cpu" else 0.6)
    assert count_encoded(seeing) == n_encoded + 1


@pytest.mark.heavy
def test_more_images_than_the_vision_encoder_keeps_read_in_small_steps(seeing, glim):
    exact = ["--dtype", "float32"] if glim.device == "cpu" else []
    sizes = [(224, 224), (200, 150), (130, 220), (224, 196), (90, 90)]
    messages = [
        user([*(image_part(encoded(random_image(*size, seed))) for size in sizes), QUESTION])
        for seed in range(4)
    ]
    whole = [logprobs_after(seeing, message)[0] for message in messages]
    with (
        glim.serve(FLASH, *SMALL, *exact, "--max-num-batched-tokens", 37) as server,
        ThreadPoolExecutor() as pool,
    ):
        pieces = list(pool.map(lambda message: logprobs_after(server, message)[0], messages))
    for ours, expected in zip(pieces, whole, strict=True):
        assert ours == pytest.approx(expected, abs=0.001 if glim.device == "cpu" else 0.6)


def test_images_follow_tool_results_that_the_template_reorders(glim):
    from transformers import PreTrainedTokenizerFast

    template = shared_path("models/GLM-5.3-Flash/chat_template.jinja")
    calls = [{"id": name, "type": "function", "function": {"name": "look", "arguments": {}}} for name in "ab"]
    pictures = {"a": plain("red", (112, 112)), "b": plain("blue", (224, 112))}
    results = [
        {"role": "tool", "tool_call_id": name, "content": [QUESTION, image_part(pictures[name])]}
        for name in "ba"
    ]
    messages = [user("Look."), {"role": "assistant", "content": "", "tool_calls": calls}, *results]
    with glim.serve(FLASH, *SMALL, "--chat-template", template) as server:
        ids = chat(server, *messages, max_tokens=1)["prompt_token_ids"]
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(FLASH / "tokenizer.json"))
    text = tokenizer.apply_chat_template(
        messages, chat_template=template.read_text(), tokenize=False, add_generation_prompt=True
    )
    first, second, third = text.split("<|image|>")
    assert ids == tokenizer.encode(
        first + 16 * "<|image|>" + second + 32 * "<|image|>" + third, add_special_tokens=False
    )


def test_a_typed_image_token_takes_no_image(seeing):
    typed = {"type": "text", "text": "<|image|> is a token."}
    ids = chat(seeing, user([typed, image_part(plain("red"))]), max_tokens=1)["prompt_token_ids"]
    assert [len(run) for run in re.findall("p+", "".join("p" if x == IMAGE_TOKEN else " " for x in ids))] == [
        16
    ]


# ---- Errors ----


def claiming(width, height):
    file = plain("red")
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


def test_bad_files_are_refused_by_name_and_cost_no_memory(seeing):
    assert colour_of(seeing, plain("red")) == "red"
    before = seeing.peak_megabytes()
    assert "claims 50000 x 50000 pixels, but the limit is 100000000" in error_message(
        seeing, image_part(claiming(50000, 50000))
    )
    assert "PNG image cannot be read" in error_message(seeing, image_part(claiming(9000, 9000)))
    assert seeing.peak_megabytes() - before < 64
    for kind in ("PNG", "JPEG", "WEBP", "GIF"):
        file = encoded(random_image(200, 200), kind)
        for length in (20, len(file) // 2, len(file) - 20):
            assert "truncated" in error_message(seeing, image_part(file[:length])), (kind, length)
    assert "is BMP, but only" in error_message(seeing, image_part(plain("red", kind="BMP")))
    assert "not JPEG, PNG, WebP or GIF" in error_message(seeing, image_part(b""))
    assert "not base64" in error_message(seeing, image_part("data:image/png;base64,*"))
    assert "must be in base64" in error_message(seeing, image_part("data:image/png,abc"))
    assert "allows at most 6" in error_message(seeing, *7 * [image_part(plain("red"))])


@pytest.mark.parametrize("arguments", [[TINY / "tiny-dsa"], [FLASH, "--language-model-only"]])
def test_a_model_without_a_vision_encoder_is_told_of_the_image(glim, arguments):
    with glim.serve(*arguments, *SMALL) as server:
        ids = chat(server, user([image_part(plain("red"))]), max_tokens=1)["prompt_token_ids"]
        assert "This image was left out" in server.post("/detokenize", tokens=ids)["prompt"]


def test_images_beyond_the_context_are_refused(glim):
    with glim.serve(FLASH, "--max-model-len", 48, "--max-num-seqs", 1) as server:
        assert "context length of 48" in error_message(server, image_part(plain("red", (224, 224))))


# ---- Remote images ----


@contextmanager
def mock_host(address):
    """Serves a red image, or redirects to what follows /to/. Yields its URL and its connections."""
    connections = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def setup(self):
            connections.append(self.client_address)
            super().setup()

        def do_GET(self):
            body = {"/red": plain("red"), "/large": bytes(33 << 20)}.get(self.path)
            self.send_response(302 if self.path.startswith("/to/") else 200 if body else 404)
            self.send_header("Location", self.path.removeprefix("/to/"))
            self.end_headers()
            self.wfile.write(body or b"a secret")

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer((address, 0), Handler) as host:
        host.handle_error = lambda *_: None
        threading.Thread(target=host.serve_forever, args=[0.01]).start()
        try:
            yield f"http://{address}:{host.server_port}", connections
        finally:
            host.shutdown()


def test_only_listed_hosts_are_fetched_from_at_every_hop(seeing):
    with mock_host("127.0.0.1") as (listed, _), mock_host("127.0.0.2") as (other, connections):
        assert colour_of(seeing, f"{listed}/red") == colour_of(seeing, f"{listed}/to/{listed}/red") == "red"
        for url in (f"{other}/red", f"{listed}/to/{other}/red"):
            assert "--allowed-media-domains does not list the host 127.0.0.2" in error_message(
                seeing, image_part(url)
            )
        assert "plain host" in error_message(seeing, image_part(other.replace("//", "//127.0.0.1@") + "/red"))
        assert "must start with" in error_message(seeing, image_part(f"file://{FLASH}/config.json"))
        assert error_message(seeing, image_part(f"{listed}/absent")).endswith("the status was 404")
        assert "larger than 32 MiB" in error_message(seeing, image_part(f"{listed}/large"))
        assert connections == []


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "unless --allowed-media-domains"),
        (["--allowed-media-domains", "localhost"], "address is not public"),
    ],
)
def test_nothing_private_is_fetched_unless_its_address_is_listed(glim, flags, message):
    with mock_host("127.0.0.1") as (url, connections), glim.serve(FLASH, *SMALL, *flags) as server:
        assert message in error_message(server, image_part(url.replace("127.0.0.1", "localhost") + "/red"))
        assert connections == []
