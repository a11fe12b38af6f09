"""/v1/completions and /v1/models, through the openai client."""

import json
from itertools import accumulate

import pytest

from support import TINY
from support.expected import text_cases

openai = pytest.importorskip("openai")
pytestmark = pytest.mark.filterwarnings(
    "ignore:deprecated:DeprecationWarning"
)  # the client's view of this route

CASES = text_cases("tiny-flash")
ROUTE = "/v1/completions"
FRANCE, CHINA, COUNT = CASES["france"], CASES["china"], CASES["count"]
STORY = "[gMASK]<sop><|system|>Reasoning Effort: Max<|user|>Tell me a story.<|assistant|><think>"


@pytest.fixture
def complete(client):
    """Greedy by default. Fields that OpenAI lacks go in `extra`."""

    def call(prompt, extra=None, **fields):
        return client.completions.create(
            model="tiny", prompt=prompt, extra_body=extra, **{"temperature": 0} | fields
        )

    return call


def test_models_lists_every_name(client):
    models = client.models.list().data
    assert [model.id for model in models] == ["tiny", "alias"]
    assert (models[0].root, models[0].max_model_len) == (str(TINY / "tiny-flash"), 32768)


def test_any_served_name_or_the_path_selects_the_model(client):
    for name in ["alias", str(TINY / "tiny-flash")]:
        assert client.completions.create(model=name, prompt="2+2=", max_tokens=1).model == "tiny"
    with pytest.raises(openai.NotFoundError, match="`other` does not exist"):
        client.completions.create(model="other", prompt="2+2=")


def test_reply(complete):
    reply = complete("The capital of France is")
    assert (reply.object, reply.id[:5]) == ("text_completion", "cmpl-")
    assert [(c.index, c.text, c.finish_reason, c.logprobs) for c in reply.choices] == [
        (0, " Paris.", "stop", None)
    ]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (5, 3, 8)


@pytest.mark.parametrize("form", [lambda case: case["request"]["prompt"], lambda case: case["prompt_ids"]])
def test_each_prompt_of_a_list_gets_n_choices(complete, form):
    reply = complete([form(FRANCE), form(CHINA)], n=2)
    assert [(c.index, c.text) for c in reply.choices] == list(enumerate([" Paris."] * 2 + [" Beijing."] * 2))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (10, 12)


def test_max_tokens_defaults_to_16(complete):
    choice = complete(COUNT["prompt_ids"], {"return_token_ids": True}).choices[0]
    assert (choice.token_ids, choice.finish_reason) == (COUNT["output_ids"][:16], "length")
    assert choice.prompt_token_ids == COUNT["prompt_ids"]


def test_ignore_eos_and_special_tokens(complete):
    extra = {"ignore_eos": True, "return_token_ids": True}
    hidden = complete(FRANCE["prompt_ids"], extra, max_tokens=6).choices[0]
    shown = complete(FRANCE["prompt_ids"], extra | {"skip_special_tokens": False}, max_tokens=6).choices[0]
    assert (hidden.token_ids[:3], len(hidden.token_ids), hidden.finish_reason) == (
        FRANCE["output_ids"],
        6,
        "length",
    )
    assert "<|" not in hidden.text
    assert shown.text.startswith(" Paris.<|endoftext|>")


def test_stop_token_ids(complete):
    choice = complete(FRANCE["prompt_ids"], {"stop_token_ids": [FRANCE["output_ids"][1]]}).choices[0]
    assert (choice.text, choice.finish_reason) == (" Paris", "stop")


@pytest.mark.parametrize(
    "stop", ["1 2 3", "top at 6", "0.</th", "nk>1", ["9 1", "4 5"], ["6 7 9", "8 9"], "9 9"]
)
def test_stop_strings_match_across_tokens_and_never_leak_into_a_stream(complete, stop):
    whole = complete(COUNT["prompt_ids"], max_tokens=32).choices[0].text
    found = [whole.index(text) for text in ([stop] if isinstance(stop, str) else stop) if text in whole]
    assert bool(found) == (stop != "9 9")
    expected = (whole[: min(found)], "stop") if found else (whole, "length")

    choice = complete(COUNT["prompt_ids"], max_tokens=32, stop=stop).choices[0]
    assert (choice.text, choice.finish_reason) == expected
    chunks = [
        chunk.choices[0] for chunk in complete(COUNT["prompt_ids"], max_tokens=32, stop=stop, stream=True)
    ]
    assert ("".join(chunk.text for chunk in chunks), chunks[-1].finish_reason) == expected


def test_echo_scores_the_prompt_as_evaluation_harnesses_read_it(complete):
    choice = complete(FRANCE["prompt_ids"], echo=True, logprobs=1, max_tokens=1).choices[0]
    scores = choice.logprobs
    assert choice.text == "".join(scores.tokens) == "The capital of France is Paris"
    assert scores.text_offset == list(accumulate(map(len, scores.tokens[:-1]), initial=0))
    assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
    assert scores.token_logprobs[1:-1] == pytest.approx(FRANCE["prompt_logprobs"], abs=0.6)
    for token, logprob, top in list(
        zip(scores.tokens, scores.token_logprobs, scores.top_logprobs, strict=True)
    )[1:]:
        assert top[token] == logprob
        assert len(top) == (1 if logprob == max(top.values()) else 2)


@pytest.mark.parametrize("prompt", ["The", "茶🍵<|user|> \x00 owl"])
def test_echo_without_output_returns_the_prompt(complete, prompt):
    reply = complete(prompt, echo=True, logprobs=0, max_tokens=0)
    choice = reply.choices[0]
    assert (choice.text, choice.finish_reason, reply.usage.completion_tokens) == (prompt, "length", 0)
    assert len(choice.logprobs.token_logprobs) == reply.usage.prompt_tokens


def test_tokens_that_share_a_name_do_not_hide_the_best_one(server):
    case = CASES["split-characters"]
    reply = server.http.post(
        "/v1/completions", json={"prompt": case["prompt_ids"], "temperature": 0, "logprobs": 20}
    )
    scores = json.loads(reply.text)["choices"][0]["logprobs"]
    assert any(len(top) < 20 for top in scores["top_logprobs"])
    assert scores["token_logprobs"] == [max(top.values()) for top in scores["top_logprobs"]]


def test_a_stream_adds_up_to_the_plain_reply(complete):
    prompts, extra = [FRANCE["prompt_ids"], COUNT["prompt_ids"]], {"return_token_ids": True}
    whole = complete(prompts, extra, echo=True, logprobs=2)
    *chunks, last = complete(
        prompts, extra, echo=True, logprobs=2, stream=True, stream_options={"include_usage": True}
    )
    assert (last.choices, last.usage) == ([], whole.usage)
    assert len({chunk.id for chunk in [*chunks, last]}) == 1
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [token for part in parts for token in part.token_ids] == choice.token_ids
        assert [token for part in parts for token in part.logprobs.tokens] == choice.logprobs.tokens
        assert [
            offset for part in parts for offset in part.logprobs.text_offset
        ] == choice.logprobs.text_offset
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]


def test_running_usage(complete):
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, _ = complete(
        COUNT["prompt_ids"], {"return_token_ids": True}, stream=True, stream_options=options
    )
    counts = accumulate(len(chunk.choices[0].token_ids) for chunk in chunks)
    assert [chunk.usage.completion_tokens for chunk in chunks] == list(counts)


def test_a_seed_decides_the_sample(complete):
    def stories(**fields):
        return [choice.text for choice in complete(STORY, temperature=1, max_tokens=24, **fields).choices]

    first = stories(seed=7, n=4)
    assert stories(seed=7, n=4) == first
    assert len(set(first)) > 1
    assert stories(seed=100, n=4) != first
    assert stories(n=4) != stories(n=4)


@pytest.mark.parametrize(("fields", "extra"), [({"top_p": 1e-6}, None), ({"top_p": 1}, {"top_k": 1})])
def test_narrow_sampling_is_greedy_at_any_temperature(complete, fields, extra):
    hot = {"temperature": 5, "seed": 1, "max_tokens": 8}
    greedy = complete(COUNT["prompt_ids"], max_tokens=8).choices[0].text
    assert complete(COUNT["prompt_ids"], extra, **hot, **fields).choices[0].text == greedy
    assert complete(COUNT["prompt_ids"], **hot, top_p=1).choices[0].text != greedy


def test_neutral_null_and_unknown_fields_are_accepted(complete):
    extra = {"repetition_penalty": 1.0, "min_p": 0, "response_format": {"type": "text"}, "novelty": [1]}
    reply = complete("2+2=", extra, logprobs=None, stop=None, frequency_penalty=0, logit_bias={}, user="u")
    assert reply.choices[0].text == "4"


def test_prompt_logprobs(server):
    case = CASES["chat-sum"]
    (choice,) = server.post(ROUTE, prompt=case["prompt_ids"], max_tokens=1, prompt_logprobs=2, logprobs=1)[
        "choices"
    ]
    in_chat = server.post("/v1/chat/completions", **case["request"], max_tokens=1, prompt_logprobs=0)
    assert len(choice["logprobs"]["tokens"]) == 1
    for (first, *rows), ranks in [(choice["prompt_logprobs"], {1, 2}), (in_chat["prompt_logprobs"], set())]:
        own = [row[str(token)]["logprob"] for row, token in zip(rows, case["prompt_ids"][1:], strict=True)]
        assert (first, own) == (None, pytest.approx(case["prompt_logprobs"], abs=0.6))
        assert all({entry["rank"] for entry in row.values()} - {None} == ranks for row in rows)


def test_fields_that_steer_sampling_reach_the_engine(server):
    def text(**fields):
        request = {"prompt": "The capital of France is", "temperature": 0, "max_tokens": 8} | fields
        return server.post(ROUTE, **request)["choices"][0]["text"]

    (seven,) = server.post("/tokenize", prompt="7")["tokens"]
    assert text(logit_bias={seven: 100}) == "7" * 8
    assert text(temperature=5, min_p=1, top_p=1) == " Paris."
    assert len(text(min_tokens=8, skip_special_tokens=False)) > len(" Paris.")
    assert text(stop="ris", include_stop_str_in_output=True) == " Paris"
    rambling = {"prompt": "Once there was a", "max_tokens": 100, "ignore_eos": True}
    unsteered = text(**rambling)
    for penalty in ["presence_penalty", "frequency_penalty", "repetition_penalty"]:
        assert text(**rambling, **{penalty: 2}) != unsteered
