"""The chat page in a real browser. GLIM_SCREENSHOTS names a folder for pictures of it."""

import json
import os
import re
import shutil
import time

import pytest
from PIL import Image

from support import TINY
from support.images import encoded

pytestmark = pytest.mark.heavy

KEY = "sesame"


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=["--no-proxy-server"])


@pytest.fixture(scope="module")
def server(glim):
    flags = ["--api-key", KEY, "--served-model-name", "tiny-flash", "--max-model-len", "32K"]
    with glim.serve(TINY / "tiny-flash", *flags) as running:
        yield running


@pytest.fixture
def page(browser, server):
    """With the key given, and greedy. It must end with no script error and no request to another host."""
    opened = browser.new_page(viewport={"width": 1000, "height": 720})
    opened.set_default_timeout(120_000)
    faults = []
    opened.on("pageerror", faults.append)
    opened.on(
        "request", lambda request: request.url.startswith((server.url, "data:")) or faults.append(request)
    )
    opened.goto(server.url)
    opened.get_by_text("a valid API key is needed").wait_for()
    opened.get_by_label("API key").fill(KEY)
    opened.get_by_label("Temperature").fill("0")
    opened.get_by_role("heading", name="glim tiny-flash").wait_for()
    yield opened
    opened.close()
    assert faults == []


def start(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def last_answer(page):
    page.get_by_role("button", name="Send").wait_for()
    return page.locator(".assistant .text").last


def ask(page, text):
    start(page, text)
    return last_answer(page)


def plant_stream(page, body):
    page.route(
        "**/chat/completions", lambda route: route.fulfill(body=body, content_type="text/event-stream")
    )


def events_of(pieces, field="content"):
    chunks = (
        {"choices": [{"delta": {field: piece}}], "usage": {"completion_tokens": i + 1}}
        for i, piece in enumerate(pieces)
    )
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)


def answer_with(page, text):
    plant_stream(page, events_of(text) + "data: [DONE]\n\n")
    return ask(page, "Hello")


def test_the_page_is_served_without_a_key_and_confined(server):
    reply = server.http.get("/")
    assert reply.headers["content-type"] == "text/html; charset=utf-8"
    assert "default-src 'none'" in reply.headers["content-security-policy"]
    for path in re.findall(r'"(page/[^"]+)"', reply.text):
        assert server.http.get(path).status_code == 200
    assert server.http.post("/").status_code == 405
    assert server.http.get("/page/tsconfig.json").status_code == 404


def test_an_uploaded_picture_is_seen(page):
    file = {
        "name": "plain.png",
        "mimeType": "image/png",
        "buffer": encoded(Image.new("RGB", (64, 64), "red")),
    }
    page.locator("#picker").set_input_files(file)
    page.locator("img[src^='data:']").wait_for()
    assert ask(page, "What colour is this?").inner_text().strip() == "The picture is red."


def test_a_conversation_remembers_and_folds_its_reasoning(page):
    page.get_by_role("button", name="Settings").click()
    ask(page, "My name is Zorb.")
    assert "122" in ask(page, "What is 59+63?").inner_text()
    thought = page.locator("details p").last
    assert not thought.is_visible()
    page.locator("summary").last.click()
    assert "59" in thought.inner_text()
    assert "Zorb" in ask(page, "What is my name?").inner_text()
    assert float(page.locator("#speed").inner_text()) > 0

    for name, width, height in ("desktop", 1000, 640), ("phone", 375, 720):
        page.set_viewport_size({"width": width, "height": height})
        assert page.evaluate("document.documentElement.scrollWidth") == width
        if folder := os.environ.get("GLIM_SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{name}.png")

    page.get_by_role("button", name="New chat").click()
    with page.expect_request("**/chat/completions") as sent:
        ask(page, "What is my name?")
    assert len(sent.value.post_data_json["messages"]) == 1


def test_stop_keeps_what_has_streamed_and_frees_the_server(page):
    def lengthen(route):
        route.continue_(post_data=json.dumps(route.request.post_data_json | {"ignore_eos": True}))

    page.route("**/chat/completions", lengthen)
    start(page, "Count to 99")
    page.locator(".assistant .text", has_text=re.compile(r"4\D+5\D+6")).wait_for()
    page.locator("#running", has_text="1").wait_for()
    assert re.fullmatch(r"[1-9]\d*%", page.locator("#cache").inner_text())
    page.get_by_role("button", name="Stop").click()
    page.locator("footer", has_text="stopped").wait_for()
    assert re.search(r"4\D+5\D+6", last_answer(page).inner_text())
    page.locator("#running", has_text="0").wait_for()


def test_a_refused_message_returns_to_the_composer(page):
    page.get_by_label("Most tokens").fill("99999")
    start(page, "What is 2+2?")
    page.get_by_text("maximum context length").wait_for()
    assert page.get_by_label("Message").input_value() == "What is 2+2?"
    assert page.locator("article").count() == 0


def test_a_broken_stream_is_not_shown_as_a_whole_answer(page):
    plant_stream(page, events_of(["Half of"]))
    assert ask(page, "Hello").inner_text() == "Half of"
    assert "failed" in page.locator("footer").inner_text()
    assert "connection closed" in page.get_by_role("alert").inner_text()


def test_markup_stays_text(page):
    markup = '<script>window.ran = 1</script><img src=x onerror="window.ran = 1">'
    links = "[a](javascript:ran=1) ![b](http://127.0.0.1:9/b.png)"
    text = f"{markup}\n\n**{markup}**\n\n```\n{markup}\n```\n\n- `{markup}`\n\n{links}"
    plant_stream(page, events_of([markup], "reasoning_content") + events_of(text) + "data: [DONE]\n\n")
    answer = ask(page, markup)
    assert answer.inner_text().count(markup) == 4
    assert page.locator("#turns").text_content().count(markup) == 6
    assert page.locator("#turns script, #turns img").count() == 0
    assert [link.get_attribute("href") for link in answer.locator("a").all()] == ["http://127.0.0.1:9/b.png"]
    assert page.evaluate("window.ran") is None


MARKDOWN = {
    "# One\n### Three": "<h3>One</h3><h4>Three</h4>",
    "*a* **b *c*** ~~d~~ `e*f*` \\*g": "<p><em>a</em> <strong>b <em>c</em></strong> <del>d</del> <code>e*f*</code> *g</p>",
    "2 * 3 * 4 and snake_case_name": "<p>2 * 3 * 4 and snake_case_name</p>",
    "3. a\n   - b\n4. c": '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ol>',
    "> a\n> b\n\n---": "<blockquote><p>a\nb</p></blockquote><hr>",
    "|a|b|\n|-|:-:|\n|1|2 \\| 3|": "<table><tr><th>a</th><th>b</th></tr><tr><td>1</td><td>2 | 3</td></tr></table>",
    "````md\n```\n# a\n````": "<pre><code>```\n# a</code></pre>",
    "```c\nint unfinished": "<pre><code>int unfinished</code></pre>",
}


def test_markdown_is_rendered(page):
    html = answer_with(page, "\n\n".join(MARKDOWN)).inner_html()
    assert re.sub("<button.*?</button>", "", html) == "".join(MARKDOWN.values())


@pytest.mark.parametrize("is_secure", [True, False])
def test_an_answer_and_its_code_are_copied_as_written(page, is_secure):
    """Without TLS, only a page on loopback has navigator.clipboard."""
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.evaluate("window.clipboard = navigator.clipboard")
    if not is_secure:
        page.evaluate("Object.defineProperty(navigator, 'clipboard', {value: undefined})")
    code = f"if a < b:\n\tprint('茶', {is_secure})"
    text = f"Try **this**:\n\n```python\n{code}\n```"
    plant_stream(page, events_of(["Hmm"], "reasoning_content") + events_of(text) + "data: [DONE]\n\n")
    ask(page, "Hello")
    for name, expected in ("Copy code", code), ("Copy answer", text):
        page.get_by_role("button", name=name).click()
        deadline = time.monotonic() + 120
        while (found := page.evaluate("clipboard.readText()")) != expected:
            assert time.monotonic() < deadline, found


def test_the_effort_reaches_the_model(page):
    page.get_by_label("Reasoning effort").select_option(label="No reasoning")
    assert ask(page, "Hello").inner_text().strip()
    assert not page.locator("details").is_visible()
    for label, effort in ("Low effort", "low"), ("Default effort", None):
        page.get_by_label("Reasoning effort").select_option(label=label)
        with page.expect_request("**/chat/completions") as sent:
            ask(page, "What is 59+63?")
        assert sent.value.post_data_json.get("reasoning_effort") == effort
    assert page.locator("details").last.is_visible()


def test_any_mixture_of_marks_renders_and_keeps_its_letters(page):
    lost = page.evaluate(r"""async () => {
        const {showMarkdown} = await import('./page/markdown.js');
        const marks = ['*', '**', '_', '`', '~~', '> ', '- ', '1. ', '# ', '|', '\n', '\n\n', '  ', '[', ']', '\\', 'x'];
        let state = 1;
        const pick = () => marks[(state = state * 48271 % 2147483647) % marks.length];
        const texts = Array.from({length: 2000}, () => Array.from({length: 40}, pick).join(''));
        texts.push('> '.repeat(20000) + 'x', '- '.repeat(20000) + 'x', '**x '.repeat(20000));
        const box = document.createElement('div'), letters = text => text.split('x').length;
        const isFenced = text => /```|~~~/.test(text);  // whose first line names a language, and is not shown
        return texts.filter(text => (showMarkdown(box, text), !isFenced(text) && letters(box.textContent) != letters(text)));
    }""")
    assert lost == []
