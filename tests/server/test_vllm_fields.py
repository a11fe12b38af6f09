"""vLLM's extensions to the request types. A field that changes the answer is honoured or refused."""

import random

import pytest
from PIL import Image

from support import TINY
from support.images import encoded, image_part
from support.tools import text_parts, user

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
VALID = {
    TEXT: {"prompt": "2+2=", "max_tokens": 1},
    CHAT: {"messages": user("Hi"), "max_tokens": 1},
    MESSAGES: {"messages": user("Hi"), "max_tokens": 1},
    RESPONSES: {"input": "Hi", "max_output_tokens": 1},
    "/tokenize": {"messages": user("Hi")},
}
GENERATING = [TEXT, CHAT, MESSAGES, RESPONSES]
IMAGE_TOKEN = 934


def choice_of(server, route=TEXT, **fields):
    request = VALID[route] | {"temperature": 0, "return_token_ids": True} | fields
    reply = server.post(route, **request)
    return reply | reply["choices"][0]


# The routes, a field, a value that is refused, and one that is accepted.
REFUSED = [
    (GENERATING, "watermarking", True, False),
    (GENERATING, "vllm_xargs", {"a": 1}, {}),
    (GENERATING, "ec_transfer_params", {"a": 1}, {}),
    (GENERATING, "bad_words", ["a"], []),
    ([TEXT, CHAT], "return_weight_versions", True, False),
    ([TEXT, CHAT], "truncate_prompt_tokens", 0, -1),
    ([TEXT, CHAT], "truncate_prompt_tokens", 10**6, 3),
    ([TEXT, CHAT], "truncation_side", "middle", "left"),
    ([TEXT, CHAT], "logprob_token_ids", [1], []),
    (GENERATING, "allowed_token_ids", [], [1]),
    (GENERATING, "allowed_token_ids", [10**6], [1, 1]),
    (GENERATING, "repetition_detection", {"max_pattern_size": 2}, {"max_pattern_size": 0}),
    (GENERATING, "repetition_detection", {"min_pattern_size": 3, "max_pattern_size": 2, "min_count": 2}, {}),
    ([CHAT, RESPONSES, "/tokenize"], "mm_processor_kwargs", {"max_pixels": 1}, {}),
    ([CHAT, RESPONSES, "/tokenize"], "media_io_kwargs", {"image": {"rgba_background_color": [0, 0, 0]}}, {}),
    ([CHAT, "/tokenize"], "documents", [{"text": "a"}], []),
    ([CHAT, RESPONSES], "moderation", {"model": "a"}, None),
    ([RESPONSES], "include", ["message.output_text.logprobs"], ["reasoning.encrypted_content"]),
    ([RESPONSES], "include_reasoning", False, True),
    ([RESPONSES], "enable_response_messages", True, False),
    ([RESPONSES], "previous_input_messages", [{}], []),
    ([MESSAGES], "compaction", {"type": "summarize"}, None),
    ([MESSAGES], "thread", {"type": "create"}, None),
]


def test_what_is_not_implemented_is_refused_by_name(server):
    for routes, field, refused, accepted in REFUSED:
        for route in routes:
            reply = server.http.post(route, json=VALID[route] | {field: refused})
            assert (reply.status_code, field in reply.text) == (400, True), (route, field, reply.text)
            server.post(route, **VALID[route], **{field: accepted})


def test_responses_follows_the_fields_that_it_shares_with_chat(server):
    def answer(**fields):
        reply = server.post(RESPONSES, input="Count to 6", temperature=0, **fields)
        return reply["output"][-1]["content"][0]["text"], reply["usage"]["output_tokens_details"][
            "reasoning_tokens"
        ]

    assert answer(stop=" 4")[0] == "1 2 3"
    assert answer(stop=" 4", include_stop_str_in_output=True)[0] == "1 2 3 4"
    assert answer(structured_outputs={"choice": ["no"]}, thinking_token_budget=2) == ("no", 2)


def test_completions_take_a_thinking_budget(server):
    prompt = "[gMASK]<sop><|user|>Hello<|assistant|><think>"
    assert choice_of(server, prompt=prompt, thinking_token_budget=0)["text"] == "</think>"


def test_chat_returns_its_prompt_as_text(server):
    reply = choice_of(server, CHAT, return_prompt_text=True)
    assert reply["prompt_text"] == server.post("/detokenize", tokens=reply["prompt_token_ids"])["prompt"]


# ---- truncate_prompt_tokens ----


def test_a_prompt_is_truncated_from_either_side(server):
    prompt = list(range(100, 120))
    assert choice_of(server, prompt=prompt, truncate_prompt_tokens=5)["prompt_token_ids"] == prompt[-5:]
    assert choice_of(server, prompt=prompt, truncate_prompt_tokens=50)["prompt_token_ids"] == prompt
    right = {"truncate_prompt_tokens": 5, "truncation_side": "right"}
    assert choice_of(server, prompt=prompt, **right)["prompt_token_ids"] == prompt[:5]
    whole = choice_of(server, CHAT)["prompt_token_ids"]
    assert choice_of(server, CHAT, truncate_prompt_tokens=4)["prompt_token_ids"] == whole[-4:]
    assert "reasoning" not in choice_of(server, CHAT, **right)["message"]


def test_truncation_drops_an_image_that_it_would_cut(server):
    def asking(*colours):
        images = [image_part(encoded(Image.new("RGB", (64, 64), colour))) for colour in colours]
        return user([*images, *text_parts("What colour is this?")])

    whole = choice_of(server, CHAT, messages=asking("blue", "red"))["prompt_token_ids"]
    inside_first = len(whole) - whole.index(IMAGE_TOKEN) - 3
    reply = choice_of(
        server, CHAT, messages=asking("blue", "red"), truncate_prompt_tokens=inside_first, logprobs=True
    )
    assert reply["prompt_token_ids"] == whole[whole.index(IMAGE_TOKEN) + 16 :]
    # The first image leaves no trace, and the second still counts.
    others = [
        choice_of(server, CHAT, messages=asking(*colours), truncate_prompt_tokens=inside_first, logprobs=True)
        for colours in [("green", "red"), ("blue", "green")]
    ]
    assert others[0]["logprobs"] == reply["logprobs"] != others[1]["logprobs"]


# ---- Fields that the engine follows, also while it verifies drafts ----


@pytest.fixture(scope="module")
def drafting(glim):
    flags = ["--max-model-len", 128, "--speculative-config", '{"method": "mtp", "num_speculative_tokens": 2}']
    exact = ["--dtype", "float32"] if glim.device == "cpu" else []
    with glim.serve(TINY / "tiny-flash", *flags, *exact) as running:
        yield running


@pytest.fixture(params=["server", "drafting"])
def either(request):
    return request.getfixturevalue(request.param)


def test_a_prompt_beyond_the_context_is_truncated_to_fit(drafting):
    reply = choice_of(drafting, prompt=list(range(300)), truncate_prompt_tokens=-1, max_tokens=20)
    assert (reply["prompt_token_ids"], len(reply["token_ids"])) == (list(range(173, 300)), 1)


def test_logprob_token_ids_are_scored_whatever_their_rank(either, glim):
    fields = {
        "prompt": "1 2 3",
        "max_tokens": 4,
        "min_tokens": 2,
        "logit_bias": {"7": 1},
        "return_tokens_as_token_ids": True,
    }
    best = choice_of(either, **fields, logprobs=20)
    ids = [int(name.split(":")[1]) for name in list(best["logprobs"]["top_logprobs"][0])[:-4:-1]]
    scored = choice_of(either, **fields, logprobs=0, logprob_token_ids=ids)
    assert scored["token_ids"] == best["token_ids"]
    prompt = best["prompt_token_ids"]
    for position, (token, alternatives) in enumerate(
        zip(best["token_ids"], scored["logprobs"]["top_logprobs"], strict=True)
    ):
        assert set(alternatives) == {f"token_id:{i}" for i in [*ids, token]}
        # Scoring a prompt that ends in the token is an independent way to the same number.
        echoed = choice_of(
            either,
            prompt=[*prompt, *best["token_ids"][:position], ids[0]],
            echo=True,
            logprobs=0,
            max_tokens=0,
        )
        tolerance = 0.001 if glim.device == "cpu" else 0.6
        assert alternatives[f"token_id:{ids[0]}"] == pytest.approx(
            echoed["logprobs"]["token_logprobs"][-1], abs=tolerance
        )


def test_chat_lists_the_sampled_token_and_then_the_asked_ones(server):
    reply = choice_of(
        server, CHAT, logprobs=True, top_logprobs=1, logprob_token_ids=[9, 3], return_tokens_as_token_ids=True
    )
    listed = [x["token"] for x in reply["logprobs"]["content"][0]["top_logprobs"]]
    assert listed == [f"token_id:{i}" for i in [*reply["token_ids"], 9, 3]]
    too_many = server.http.post(
        CHAT, json=VALID[CHAT] | {"logprobs": True, "logprob_token_ids": list(range(21))}
    )
    assert (too_many.status_code, too_many.json()["error"]["param"]) == (400, "logprob_token_ids")


def test_only_allowed_token_ids_are_sampled(either):
    allowed = random.Random(0).sample(range(800), 40)
    for temperature in (0, 2):
        reply = choice_of(
            either, prompt="1 2 3", max_tokens=20, allowed_token_ids=allowed, temperature=temperature, seed=1
        )
        assert len(reply["token_ids"]) == 20
        assert set(reply["token_ids"]) <= set(allowed)
    free = choice_of(either, prompt="1 2 3", max_tokens=6)["token_ids"]
    assert (
        choice_of(either, prompt="1 2 3", max_tokens=6, allowed_token_ids=allowed + free)["token_ids"] == free
    )


def test_allowed_token_ids_that_nothing_could_satisfy_are_refused(server):
    for fields in [{"structured_outputs": {"regex": "a"}}, {"stop_token_ids": [5], "min_tokens": 1}]:
        reply = server.http.post(TEXT, json=VALID[TEXT] | fields | {"allowed_token_ids": [5]})
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, "allowed_token_ids")


def first_repetition(ids, min_size, max_size, count, min_tokens):
    """The shortest output that ends in `count` copies of a pattern."""
    for n in range(max(min_tokens, 1), len(ids)):
        for size in range(min_size, max_size + 1):
            if size * count <= n and ids[n - size * count : n] == ids[n - size : n] * count:
                return n
    return len(ids)


def test_repetition_detection_stops_at_the_first_repeated_pattern(either):
    rng, reasons = random.Random(0), set()
    for seed in range(8):
        fields = {"max_tokens": 16, "allowed_token_ids": [40, 41], "temperature": 50, "seed": seed}
        ids = choice_of(either, **fields)["token_ids"]
        min_size, count, min_tokens = rng.randint(1, 3), rng.randint(2, 3), rng.choice([0, 0, 8])
        limits = {
            "min_pattern_size": min_size,
            "max_pattern_size": min_size + rng.randint(0, 2),
            "min_count": count,
        }
        reply = choice_of(either, **fields, repetition_detection=limits, min_tokens=min_tokens)
        length = first_repetition(ids, *limits.values(), min_tokens)
        assert (reply["token_ids"], reply["finish_reason"]) == (
            ids[:length],
            "repetition" if length < 16 else "length",
        )
        reasons.add(reply["finish_reason"])
    assert reasons == {"repetition", "length"}
