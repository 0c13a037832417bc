"""The web page, in Chromium, with a model that answers by script."""

import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from support.call_formats import FORMATS
from support.scripted import cue, write_scripted_model
from support.seeing import data_url, image_part, png, text_part
from support.server import Server

SMALL = ("--device", "cpu", "--threads", 1, "--kv-cache-memory-bytes", "4M")
PATIENCE_SECONDS = 30
PREFIX = "/behind/a/proxy"

MARKUP = "<img src=x onerror=alert(1)><b>&amp;</b>"
NAME = f'{MARKUP} "a\\b"}} 1'
CODE = f"if (a < b) {{\n    return '{MARKUP}';\n}}"
THOUGHT = f"Look first: {MARKUP}"
CALLS = [("read", {"path": MARKUP}), ("&lt;list", {"depth": 2})]
TOOLS = [{"type": "function", "function": {"name": "read", "parameters": {"type": "object"}}}]
REPLIES = [
    "Good morning, naïve 雪.",
    f"<think>{THOUGHT}</think>\n\nUse **this** `<u>`, {MARKUP}\n```c\n{CODE}\n```\nThat is all.",
    "<think>Two tools will do.</think>\n\n" + FORMATS["hermes"].reply(CALLS),
    "Both have answered!",
    "One two three four five six seven eight nine ten eleven twelve",
]
GREETING, MARKED_UP, CALLING, DONE, COUNTING = range(len(REPLIES))


class Relay(BaseHTTPRequestHandler):
    def relay(self):
        proxy = self.server
        if not self.path.startswith(PREFIX):
            return self.send_error(404)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if body:
            proxy.bodies.append(json.loads(body))
        url = proxy.target + (self.path.removeprefix(PREFIX) or "/")
        headers = [(name, value.encode("latin-1")) for name, value in self.headers.items()]
        try:
            reply = proxy.client.request(self.command, url, content=body, headers=headers)
        except httpx.TransportError:
            return self.send_error(502)
        self.send_response(reply.status_code)
        self.send_header("Content-Type", reply.headers["Content-Type"])
        self.end_headers()
        whole = sent = reply.content
        if proxy.metrics and url.endswith("/metrics"):
            whole = sent = proxy.metrics
        if body and proxy.hold_at:
            sent = sent[: sent.rindex(b"data: ", 0, sent.index(proxy.hold_at))]
        self.wfile.write(sent)
        if sent != whole:
            proxy.released.wait(PATIENCE_SECONDS)
            self.wfile.write(b"" if proxy.breaks else whole[len(sent) :])

    do_GET = do_POST = relay

    def log_message(self, *arguments):
        pass


class Proxy(ThreadingHTTPServer):
    """Serves `target` under PREFIX, notes the bodies, and can hold a stream part of the way."""

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), Relay)
        self.url = f"http://127.0.0.1:{self.server_port}{PREFIX}"
        self.target = target
        self.client = httpx.Client(trust_env=False, verify=False)
        self.bodies = []
        self.metrics = None  # in place of the server's
        self.hold_at = None  # the event with these bytes, and the rest, wait for `released`
        self.released = threading.Event()
        self.breaks = False  # and then never come


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_scripted_model(
        tmp_path_factory.mktemp("page"), REPLIES, FORMATS["hermes"].template
    )


@pytest.fixture(scope="module")
def server(nybble, folder):
    with Server(nybble, folder, *SMALL, "--served-model-name", NAME) as server:
        yield server


@pytest.fixture
def proxy(server):
    with Proxy(server.url) as proxy, proxy.client:
        threading.Thread(target=proxy.serve_forever, args=[0.01]).start()
        yield proxy
        proxy.released.set()
        proxy.shutdown()


@pytest.fixture(scope="module")
def tab():
    """A new one is slow to open. Each test has a port, and so a storage, of its own."""
    path = shutil.which("chromium-headless-shell") or shutil.which("chromium")
    if not path:
        pytest.skip("there is no chromium on the PATH")
    expect.set_options(timeout=PATIENCE_SECONDS * 1000)
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=path) as browser,
    ):
        tab = browser.new_page(viewport={"width": 1200, "height": 800})
        tab.clock.install()
        yield tab


@pytest.fixture
def page(tab, proxy):
    """The page behind the proxy. It may not throw, break its policy, or ask anyone else."""
    faults, urls = [], []
    listeners = {
        "pageerror": lambda error: faults.append(error),
        "console": lambda line: "Failed to load" in line.text or faults.append(line.text),
        "request": lambda request: urls.append(request.url),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.goto(proxy.url + "/")
    yield tab
    tab.goto("about:blank")
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert not faults
    assert all(url.startswith(proxy.url) for url in urls)


def send(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def answered(page, count):
    """The last turn, once there are so many."""
    expect(page.locator("article[aria-busy=false]")).to_have_count(count)
    return page.locator("article").last


def test_the_page_is_public_and_has_a_strict_policy(serve, folder):
    response = serve(folder, *SMALL, "--api-key", "secret").get("/")
    assert response.status_code == 200
    assert response.headers["content-type"] == "text/html; charset=utf-8"
    policy = re.search(r'Content-Security-Policy" content="([^"]*)', response.text)[1]
    assert policy.startswith("default-src 'none'; script-src 'sha256-")
    assert "unsafe" not in policy


def test_markup_stays_text_and_the_chat_outlives_a_reload(page):
    send(page, MARKUP + cue(MARKED_UP))
    answered(page, 1)
    page.keyboard.type("half a th")
    page.reload()
    turn = answered(page, 1)
    expect(page.locator("#draft")).to_have_value("half a th")
    expect(page.locator("#model")).to_have_text(NAME)
    expect(turn.locator(".question")).to_have_text(MARKUP + cue(MARKED_UP))
    expect(turn.locator(".content p")).to_have_text([f"Use this <u>, {MARKUP}", "That is all."])
    assert turn.locator(".content pre").text_content() == CODE
    expect(turn.get_by_text(THOUGHT)).to_be_hidden()
    turn.locator("summary").press("Enter")
    expect(turn.get_by_text(THOUGHT)).to_be_visible()
    expect(page.locator("img, b, u")).to_have_count(0)

    page.set_viewport_size({"width": 320, "height": 600})
    width = page.evaluate("document.documentElement.scrollWidth")
    page.set_viewport_size({"width": 1200, "height": 800})
    assert width == 320


def choose(page, data, name="a.png", kind="image/png"):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Image", exact=True).click()
    chooser.value.set_files({"name": name, "mimeType": kind, "buffer": data})


def hand_over(page, event, data):
    """As a paste or a drop of a file does."""
    script = """(draft, [kind, bytes]) => {
        const data = new DataTransfer();
        data.items.add(new File([new Uint8Array(bytes)], "a.png", { type: "image/png" }));
        const options = { bubbles: true, clipboardData: data, dataTransfer: data };
        draft.dispatchEvent(new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, options));
    }"""
    page.locator("#draft").evaluate(script, [event, list(data)])


def test_images_are_chosen_pasted_dropped_and_kept(page, proxy, serve, seeing_model):
    proxy.target = serve(seeing_model, *SMALL[:-1], "64M", "--max-model-len", 1024).url
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("Max tokens").fill("2")
    files = [png(seed=seed) for seed in range(3)]
    tray = page.locator("#attachments img")
    choose(page, files[0])
    expect(tray).to_have_count(1)
    hand_over(page, "paste", files[1])
    expect(tray).to_have_count(2)
    hand_over(page, "drop", files[2])
    expect(tray).to_have_count(3)
    page.get_by_label("Remove image 1").click()
    page.reload()
    send(page, "What?")
    answered(page, 1)
    asked = [image_part(files[1]), image_part(files[2]), text_part("What?")]
    assert proxy.bodies[0]["messages"] == [{"role": "user", "content": asked}]
    expect(tray).to_have_count(0)
    page.reload()
    expect(page.locator("article img").last).to_have_attribute("src", data_url(files[2]))
    expect(page.locator("article img").last).to_have_js_property("naturalWidth", 75)

    choose(page, png(1300, 1200))  # more than the browser stores
    expect(tray).to_have_count(1)
    send(page, "")
    answered(page, 2)
    assert proxy.bodies[1]["messages"][0]["content"] == asked
    page.reload()
    expect(answered(page, 2).locator(".question")).to_contain_text("too large to outlive")


def test_an_image_that_is_refused_goes_back_to_the_box(page):
    choose(page, b"%PDF", "a.pdf", "application/pdf")
    expect(page.get_by_role("alert")).to_have_text("a.pdf is not a PNG, JPEG or WebP image.")
    choose(page, png())
    expect(page.locator("#attachments img")).to_have_count(1)
    send(page, cue(GREETING))
    expect(page.get_by_role("alert")).to_contain_text("images are not supported")
    page.get_by_label("Remove image 1").click()
    page.keyboard.press("Enter")
    expect(answered(page, 1).locator(".content")).to_have_text(REPLIES[GREETING])


def test_settings_and_a_tool_loop_by_keyboard(page, proxy):
    page.get_by_role("button", name="Settings").press("Enter")
    for text in "Be brief.", "0", "500":
        page.keyboard.insert_text(text)
        page.keyboard.press("Tab")
    page.keyboard.press("ArrowDown")
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Tab")
    page.keyboard.insert_text(json.dumps(TOOLS))
    send(page, cue(GREETING))
    expect(answered(page, 1).locator(".content")).to_have_text(REPLIES[GREETING])
    expected = {"temperature": 0, "max_completion_tokens": 500, "tools": TOOLS}
    assert proxy.bodies[0].items() >= expected.items()
    assert proxy.bodies[0]["messages"][0] == {"role": "system", "content": "Be brief."}
    assert proxy.bodies[0]["chat_template_kwargs"]["enable_thinking"] is False

    page.get_by_label("Thinking").select_option("Default")
    send(page, cue(CALLING))
    calls = answered(page, 2).locator(".call")
    expect(calls.locator("legend code")).to_have_text([name for name, _ in CALLS])
    expect(calls.locator("pre")).to_have_text([json.dumps(arguments) for _, arguments in CALLS])
    page.keyboard.insert_text("a file")
    page.keyboard.press("Tab")
    page.keyboard.insert_text(cue(DONE))
    page.keyboard.press("Enter")
    turn = answered(page, 3)
    expect(turn.locator(".content")).to_have_text(REPLIES[DONE])
    expect(page.get_by_role("button", name="Send results")).to_have_count(0)

    *_, answer, first, second = proxy.bodies[-1]["messages"]
    assert answer["reasoning"] == "Two tools will do."
    assert [(result["tool_call_id"], result["content"]) for result in (first, second)] == [
        (answer["tool_calls"][0]["id"], "a file"),
        (answer["tool_calls"][1]["id"], cue(DONE)),
    ]
    usages = [
        [int(number) for number in re.findall(r"\d+", text)[:3]]
        for text in page.locator(".usage").all_text_contents()
    ]
    (prompt, _, generated), (_, cached, _) = usages[-2:]
    assert cached == prompt + generated - 1

    page.get_by_role("button", name="New chat").press("Enter")
    send(page, cue(GREETING))
    answered(page, 1)
    assert [message["role"] for message in proxy.bodies[-1]["messages"]] == ["system", "user"]


@pytest.mark.parametrize("ending", ["completes", "stops", "breaks"])
def test_an_answer_shows_as_it_comes(page, proxy, ending):
    proxy.hold_at = b'"completion_tokens":8,'
    proxy.breaks = ending != "completes"
    send(page, cue(COUNTING))
    expect(page.locator(".usage")).to_contain_text("7 generated")
    part = page.locator(".content").text_content()
    assert part and REPLIES[COUNTING].startswith(part) and part != REPLIES[COUNTING]
    if ending == "stops":
        page.get_by_role("button", name="Stop").click()
    else:
        page.clock.fast_forward(1000)  # the answer takes long enough to be timed
        proxy.released.set()

    turn = answered(page, 1)
    note = {"completes": r"\d tok/s", "stops": "^Stopped", "breaks": "^Incomplete"}[ending]
    expect(turn.locator(".usage")).to_contain_text(re.compile(note))
    expect(turn.locator(".content")).to_have_text(part if proxy.breaks else REPLIES[COUNTING])
    expect(page.get_by_role("alert")).to_be_visible(visible=ending == "breaks")


def test_a_call_that_was_cut_is_not_sent_back(page, proxy):
    page.get_by_role("button", name="Settings").click()
    page.get_by_role("button", name="Insert an example tool").click()
    page.get_by_label("Max tokens").fill("30")
    send(page, cue(CALLING))
    turn = answered(page, 1)
    expect(turn.get_by_text("This call is unfinished")).to_be_visible()
    expect(turn.locator(".usage")).to_contain_text("Cut at the token limit")
    send(page, cue(DONE))
    answered(page, 2)
    assert [message["role"] for message in proxy.bodies[-1]["messages"]][1:] == [
        "assistant",
        "user",
    ]
    assert "tool_calls" not in proxy.bodies[-1]["messages"][1]


def test_an_error_leaves_what_was_typed(page):
    page.get_by_role("button", name="Settings").click()
    for label, value, message in [
        ("Tools", "[{", "The tools are not JSON"),
        ("Tools", "5", "400: tools"),
        ("Temperature", "-1", "Temperature: "),
    ]:
        page.get_by_label(label).fill(value)
        send(page, "Two\nlines")
        expect(page.get_by_role("alert")).to_contain_text(message)
        expect(page.locator("#draft")).to_have_value("Two\nlines")
        expect(page.locator("article")).to_have_count(0)


def test_it_asks_for_the_key(page, proxy, serve, folder):
    proxy.target = serve(folder, *SMALL, "--api-key", "sécret").url
    page.goto(proxy.url)  # with no slash at the end
    expect(page.get_by_label("API key")).to_be_focused()
    expect(page.get_by_role("status")).to_have_text("Live")
    page.keyboard.type("wrong\n")
    expect(page.get_by_role("alert")).to_contain_text("refused that API key")
    page.keyboard.type("sécret\n")
    expect(page.get_by_label("API key")).to_be_hidden()
    page.reload()
    send(page, cue(GREETING))
    expect(answered(page, 1).locator(".content")).to_have_text(REPLIES[GREETING])


def test_the_message_box_starts_with_the_focus(page):
    expect(page.locator("#draft")).to_be_focused()


def test_a_refusal_before_the_first_paint_keeps_the_focus(page, proxy):
    # No network is as quick. The script stays in the tab, so it acts on this address alone.
    page.add_init_script("""if (location.search === "?refused") {
        window.fetch = async () => ({ ok: false, status: 401, json: async () => null });
    }""")
    for _ in range(5):  # a load may still paint before its script runs
        page.goto(proxy.url + "/?refused")
        page.screenshot()  # which waits for a paint
        expect(page.get_by_label("API key")).to_be_focused()


def poll(page):
    """Skips the wait for the page's next poll. Each poll moves the lines."""
    line = page.get_by_role("figure", name="Requests in flight").locator(".line").first
    before = line.get_attribute("d") or ""
    page.clock.fast_forward(1000)
    expect(line).not_to_have_attribute("d", before)


def poll_until(page, locator, pattern):
    for _ in range(5):
        if re.search(pattern, locator.text_content()):
            return
        poll(page)
    raise AssertionError(f"{locator.text_content()!r} never matched {pattern!r}")


def legend(page, title):
    return page.get_by_role("figure", name=title).locator("dl")


def test_charts_show_what_the_metrics_say(page, proxy):
    def metrics(answers):
        """Each answer has nine gaps of under 10 ms, and one of 10 to 30 ms, on two engines."""
        gaps = "vllm:inter_token_latency_seconds"
        return f"""
process_start_time_seconds 1
vllm:iteration_tokens_total_count {answers}
vllm:num_requests_running{{model_name="after {answers}"}} 3
vllm:num_requests_waiting{{engine="0"}} 1
vllm:num_requests_waiting{{engine="1"}} 4
nybble_cache_used_bytes{{engine="0",tier="pool"}} 0
nybble_cache_used_bytes{{engine="0",tier="disk"}} 1024
nybble_cache_used_bytes{{engine="1",tier="pool"}} 512
nybble_cache_size_bytes{{engine="0",tier="pool"}} 1024
nybble_cache_size_bytes{{engine="0",tier="disk"}} {2**40}
nybble_cache_size_bytes{{engine="1",tier="pool"}} 1024
{gaps}_bucket{{engine="0",le="0.01"}} {5 * answers}
{gaps}_bucket{{engine="0",le="0.03"}} {5 * answers}
{gaps}_bucket{{engine="0",le="+Inf"}} {5 * answers}
{gaps}_sum{{engine="0"}} {0.03 * answers}
{gaps}_count{{engine="0"}} {5 * answers}
{gaps}_bucket{{engine="1",le="0.01"}} {4 * answers}
{gaps}_bucket{{engine="1",le="0.03"}} {5 * answers}
{gaps}_bucket{{engine="1",le="+Inf"}} {5 * answers}
{gaps}_sum{{engine="1"}} {0.05 * answers}
{gaps}_count{{engine="1"}} {5 * answers}
"""

    for answers in 100, 107:
        proxy.metrics = metrics(answers).encode()
        poll_until(page, page.locator("#model"), f"after {answers}")
    for title, values in {
        "Time between tokens": ["8 ms", "20 ms"],
        "Requests in flight": ["3", "5"],
        "Cache tiers": ["25%", "0%"],
    }.items():
        expect(legend(page, title).locator("dd:visible")).to_have_text(values)
    tiers = legend(page, "Cache tiers").locator("dt:visible")
    expect(tiers).to_have_text(["Pool 2 KiB", "Disk 1 TiB"])


def first_token_seconds(server):
    return float(re.search(r"first_token_seconds_sum\S* (\S+)", server.get("/metrics").text)[1])


def test_charts_follow_the_server_through_a_restart(page, proxy, serve, folder):
    first = serve(folder, *SMALL, "--served-model-name", "first")
    first.chat(cue(DONE))  # so that its counters are all above the second server's
    before = first_token_seconds(first)
    proxy.target = first.url
    poll_until(page, page.locator("#model"), "first")
    expect(legend(page, "Cache tiers").locator("dt:visible")).to_have_text(["Pool 4 MiB"])
    first.chat(cue(COUNTING))
    poll_until(page, legend(page, "Output"), "Generated[0.]*[1-9]")
    seconds = first_token_seconds(first) - before
    mean, unit = legend(page, "Time to first token").locator("dd").first.text_content().split()
    assert float(mean) / {"ms": 1000, "s": 1}[unit] == pytest.approx(seconds, rel=0.01)
    expect(legend(page, "Time between tokens")).to_have_text(re.compile(r"Mean\d.*p95\d"))
    expect(legend(page, "Prompts")).to_have_text(re.compile("Computed[0.]*[1-9].*Cached0"))
    expect(legend(page, "Requests in flight")).to_have_text("Running0Waiting0")

    # The counters fall between two polls.
    second = serve(folder, *SMALL, "--served-model-name", "second", "--cache-ram", "8M")
    proxy.target = second.url
    poll_until(page, page.locator("#model"), "second")
    poll_until(page, legend(page, "Output"), "Generated0$")
    expect(legend(page, "Cache tiers").locator("dt:visible")).to_have_count(2)
    line = page.get_by_role("figure", name="Output").locator(".line").get_attribute("d")
    heights = [float(y) for y in re.findall(r",([^LMh]+)", line)]
    assert 0 <= min(heights) < 100 and max(heights) == 100

    second.stop()
    poll_until(page, page.get_by_role("status"), "Server away")
    expect(legend(page, "Output")).to_have_text("Generated–")
    expect(page.locator("path.away").first).to_be_visible()
    proxy.target = first.url
    poll_until(page, page.get_by_role("status"), "Live")
