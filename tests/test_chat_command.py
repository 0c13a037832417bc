"""`nybble chat`, through pipes and through a terminal. The server says what it should answer."""

import json
import os
import re
import shutil
import subprocess

import pytest

from support.server import Server
from support.terminal import PATIENCE_SECONDS, Terminal

FLAGS = ["--device", "cpu", "--seed", "5", "--temperature", "1.5"]
SAMPLING = {"seed": 5, "temperature": 1.5}


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model()


@pytest.fixture(scope="module")
def answer_to(nybble, model):
    """Takes the turns so far, the user's first."""
    with Server(nybble, model, "--device", "cpu") as server:

        def answer(*turns, system=None):
            messages = [{"role": "system", "content": system}] if system else []
            for number, content in enumerate(turns):
                messages.append({"role": ["user", "assistant"][number % 2], "content": content})
            response = server.chat(messages, max_tokens=12, **SAMPLING)
            return response["choices"][0]["message"]["content"]

        yield answer


@pytest.fixture
def chat(nybble, model):
    def run(*flags, stdin=b""):
        command = [nybble, "chat", model, *FLAGS, "--max-tokens", "12", *flags]
        result = subprocess.run(command, input=stdin, capture_output=True)
        return result.returncode, result.stdout.decode(), result.stderr.decode()

    return run


@pytest.fixture
def terminal(nybble):
    opened = []

    def open_chat(model, *flags):
        opened.append(Terminal([nybble, "chat", model, *FLAGS, *flags]))
        opened[-1].type("")
        return opened[-1]

    yield open_chat
    for one in opened:
        one.close()


def as_shown(text):
    return re.sub(
        r"[\0-\x08\x0b-\x1f\x7f-\x9f]", lambda m: f"\\x{ord(m[0]):02x}", text.replace("\r", "")
    )


def test_one_answer(chat, answer_to):
    status, output, log = chat("-p", "Grüß <|im_end|>", "--system", "Be brief.")
    assert "for up to 1 sequence of" in log
    assert (status, output) == (0, answer_to("Grüß <|im_end|>", system="Be brief.") + "\n")


def test_each_piped_line_is_a_turn(chat, answer_to):
    first = answer_to("one")
    status, output, _ = chat(stdin=b"one\r\n\ntwo")
    assert (status, output) == (0, f"{first}\n{answer_to('one', first, 'two')}\n")


def test_full_context_forgets_the_oldest_turn(chat, answer_to):
    turns = ["1" * 50, "2" * 50]
    flags = ["--max-model-len", "128", "--system", "Hi"]
    status, output, log = chat(*flags, stdin="\n".join(turns).encode())
    assert (status, output) == (0, "".join(answer_to(turn, system="Hi") + "\n" for turn in turns))
    assert "the context is full" in log


@pytest.mark.parametrize(
    ("stdin", "complaint"), [(b"1" * 200, "--max-model-len"), (b"caf\xe9", "UTF-8")]
)
def test_a_script_stops_at_a_bad_message(chat, stdin, complaint):
    status, output, log = chat("--max-model-len", "128", stdin=stdin + b"\nHi\n")
    assert (status, output) == (1, "")
    assert complaint in log.splitlines()[-1]


def test_editing_and_history(terminal, model, answer_to):
    screen = terminal(model, "--max-tokens", "12", "--max-model-len", "256")
    first = answer_to("¡hé漢")
    assert as_shown(first) in screen.type("hé漢ü\x7f\x01¡\r")
    assert as_shown(answer_to("¡hé漢", first, "¡hé漢")) in screen.type("\x1b[A\r")
    assert "send a shorter message" in screen.type("1" * 300 + "\r")
    screen.type("/clear\r")
    for _ in range(20):  # Ctrl-C comes while the editor is still busy with the letters
        os.write(screen.side, b"dropped" * 5)
        screen.type("dropped\x03")
    assert as_shown(answer_to("two\n\tlines")) in screen.type("two\r\tlines\r")
    screen.type("\x04", until=b"\n")
    assert screen.process.wait(PATIENCE_SECONDS) == 0


def test_control_characters_do_not_reach_a_terminal(terminal, model, tmp_path):
    hostile = shutil.copytree(model, tmp_path / "model")
    file = json.loads((hostile / "tokenizer.json").read_text())
    file["model"]["merges"] = []
    file["model"]["vocab"] = {
        token if id < 256 else f"\x1b]0;{id}\x07\x9b\r\x7f": id
        for token, id in file["model"]["vocab"].items()
    }
    (hostile / "tokenizer.json").write_text(json.dumps(file))
    screen = terminal(hostile, "--max-tokens", "100", "--temperature", "100")
    shown = screen.type("Hi\r")
    assert re.search(r"\\x1b\]0;\d+\\x07\\x9b\\x7f", shown)
    assert "\x1b]" not in shown and "\x9b" not in shown


def test_ctrl_c_stops_an_answer(terminal, real_model):
    screen = terminal(real_model, "--temperature", "100", "--max-tokens", "4000")
    screen.type("Hi\r", until=rb"\n[\s\S]{20}")
    assert "cut off" not in screen.type("\x03")
    screen.type("\x04", until=b"\n")
    assert screen.process.wait(PATIENCE_SECONDS) == 0
