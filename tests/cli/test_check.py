"""`glim check` against servers other than glim: what it sends, how it reads answers, and what it reports."""

import json
import re

import pytest

from support.loopback import LoopbackServer

KNOWN = {
    "What is the capital of France?": "It is **Paris**.",
    "What is the capital of China?": "中国的首都是北京。",
    "What is 2+2?": "Four.",
    "你好": "您好！",
}


class Reader(LoopbackServer):
    """A model whose tokens are words. It finds a fact if that lies within its window."""

    def __init__(self, window=10**6, thought="", thinks_in_content=False, context=None, key=None):
        super().__init__()
        self.window, self.thought, self.thinks_in_content = window, thought, thinks_in_content
        self.context, self.key = context, key
        self.known, self.logprobs = dict(KNOWN), {}
        self.gives_logprobs = True
        self.requests = []

    def answer(self, exchange):
        body = exchange.rfile.read(int(exchange.headers.get("Content-Length", 0)))
        if exchange.headers["Authorization"] != (self.key and f"Bearer {self.key}"):
            exchange.reply(401, {"error": "wrong key"})
        elif exchange.path == "/v1/models":
            exchange.reply(200, {"data": [{"id": "reader", "max_model_len": self.context}, {"id": "other"}]})
        elif exchange.path == "/v1/chat/completions":
            self.requests.append(json.loads(body))
            exchange.reply(*self.complete(self.requests[-1]))
        else:
            exchange.reply(404)

    def say(self, prompt):
        if asked := re.search(r"What is the code of the (\w+)\?$", prompt):
            found = re.search(rf"code of the {asked[1]} is (\d+)", " ".join(prompt.split()[-self.window :]))
            return f"It is {found[1]}." if found else "I cannot find it."
        return self.known.get(prompt, "Go on.")

    def complete(self, request):
        prompt = request["messages"][-1]["content"]
        n_prompt = len(prompt.split()) + 5
        room = (self.context or 10**6) - n_prompt
        limit, said = request.get("max_tokens", room), self.say(prompt)
        if not 0 < limit <= room:
            return 400, {"error": "the context is too short"}
        if said is None:
            return 500, {"error": "out of memory"}
        whole = [*self.thought.split(), "</think>", *said.split()]
        words = whole[:limit]
        reasoning, _, content = " ".join(words).partition("</think>")
        message = {"content": content or None, "reasoning": reasoning}
        choice = {
            "message": {"content": " ".join(words)} if self.thinks_in_content else message,
            "finish_reason": "stop" if words == whole else "length",
        }
        if request.get("logprobs") and self.gives_logprobs:
            choice["logprobs"] = {
                "content": [{"token": w, "logprob": self.logprobs.get(w, -0.1)} for w in words]
            }
        return 200, {
            "choices": [choice],
            "usage": {"prompt_tokens": n_prompt, "completion_tokens": len(words)},
        }


@pytest.fixture
def check(glim, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def run(*arguments):
        result = glim.run("check", *arguments)
        result.verdicts = re.findall(r"^  (\S+)", result.stdout, re.MULTILINE)
        return result

    return run


@pytest.mark.parametrize("thinks_in_content", [False, True])
def test_a_server_that_reasons_at_length_passes(check, thinks_in_content):
    with Reader(thought="Perhaps London, or 5. " * 3000, thinks_in_content=thinks_in_content) as server:
        result = check(server.url + "/v1/")
    assert (result.returncode, result.verdicts) == (0, ["ok"] * 7)
    assert {(request["model"], request["temperature"]) for request in server.requests} == {("reader", 0)}


@pytest.mark.parametrize("thinks_in_content", [False, True])
def test_correct_reasoning_does_not_excuse_a_wrong_or_missing_answer(check, thinks_in_content):
    with Reader(thought="Paris Beijing 4 你好 " * 10, thinks_in_content=thinks_in_content) as server:
        server.known = dict(zip(KNOWN, ["Parisian", "", "14", "\x1b[2J" + "!" * 500], strict=True))
        result = check(server.url.removeprefix("http://"))
        assert check(server.url, "--max-tokens", 20).verdicts == ["UNFINISHED"] * 7
    assert (result.returncode, result.verdicts) == (1, ["WRONG"] * 4 + ["ok"] * 3)
    assert "4 of 7 answers failed" in result.stderr
    assert "\x1b" not in result.stdout


@pytest.mark.parametrize(("flags", "limit"), [([], 2048), (["--selection-limit", "4K"], 4096)])
def test_every_fact_lies_well_beyond_the_selection_limit(check, flags, limit):
    with Reader(window=int(2.5 * limit)) as server:
        result = check(server.url, *flags)
    assert (result.returncode, result.verdicts) == (1, ["ok"] * 4 + ["CONTEXT-BLIND"] * 3)


@pytest.mark.parametrize(("context", "reaches"), [(4096, True), (2048, False)])
def test_a_short_context_is_probed_as_far_as_it_goes(check, context, reaches):
    with Reader(context=context, window=2048) as server:
        result = check(server.url)
    assert result.verdicts[:5] == ["ok"] * 4 + ["CONTEXT-BLIND" if reaches else "ok"]
    assert ("no room for a fact beyond the selection limit of 2048" in result.stderr) != reaches


def test_a_failed_request_is_a_failed_probe(check):
    with Reader() as server:
        server.known["What is 2+2?"] = None
        result = check(server.url, "--model", "other")
    assert (result.returncode, result.verdicts) == (1, ["ok"] * 2 + ["ERROR"] + ["ok"] * 4)
    assert 'status 500: {"error": "out of memory"}' in result.stderr
    assert server.requests[0]["model"] == "other"


def test_what_is_not_an_open_server_is_explained(check):
    with Reader(key="secret") as server:
        assert "/v1/models: status 401" in check(server.url).stderr
        assert "/ui/v1/models: status 404" in check(server.url + "/ui", "--api-key", "secret").stderr
    assert "neither http:// nor https://" in check("file:///absent").stderr
    assert "URL is missing" in check().stderr


def test_a_planted_divergence_is_located(check):
    with Reader(key="one") as first, Reader(key="two") as second:
        second.known["What is the capital of France?"] = "It is surely Paris."
        second.known["What is 2+2?"] += " Yes."
        second.logprobs = {"7305.": -0.9, "9164.": -0.3}
        flags = [first.url, "--api-key", "one", "--against", second.url, "--against-api-key", "two"]
        result = check(*flags)
        assert check(*flags, "--tolerance", 0.1).verdicts[-1] == "PARTED"
    assert result.returncode == 0
    assert result.verdicts == ["ok"] * 14 + ["PARTED", "same", "PARTED", "same", "same", "PARTED", "same"]
    assert 'tokens diverge at token 4: "**Paris**." (-0.100) against "surely" (-0.100)' in result.stdout
    assert 'tokens diverge at token 3: the end against "Yes."' in result.stdout
    assert "log-probabilities diverge at token 4, by 0.800" in result.stdout


def test_a_comparison_without_log_probabilities_fails(check):
    with Reader() as first, Reader() as second:
        second.gives_logprobs = False
        result = check(first.url, "--against", second.url)
    assert (result.returncode, result.verdicts) == (1, ["ok"] * 14 + ["ERROR"] * 7)
    assert f"{second.url} gave no log-probabilities" in result.stdout
