"""Runs `nybble serve` for a test."""

import json
import re
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import httpx

START_SECONDS = 240
REQUEST_SECONDS = 240
STOP_SECONDS = 20


class StartError(Exception):
    """The server ended, or gave no address. The message is all that it printed."""

    def __init__(self, log: str, status: int) -> None:
        super().__init__(log)
        self.status = status


class Server:
    """A running server on a free port. Use it in a `with`, or call stop()."""

    def __init__(
        self,
        nybble: Path,
        model: Path | str,
        *flags: object,
        env: dict[str, str] | None = None,
        launcher: Sequence[object] = (),
    ) -> None:
        self.model = str(model)  # the name that it serves, unless a flag gives another
        self.url = ""  # "http://127.0.0.1:PORT"
        self._lines: list[str] = []
        self._settled = threading.Event()
        command = [*launcher, nybble, "serve", self.model, "--port", 0, *flags]
        self.process = subprocess.Popen(
            [str(word) for word in command],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            env=env,
        )
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()
        self._settled.wait(START_SECONDS)
        if not self.url:
            status = self._end_process(patience=STOP_SECONDS)
            raise StartError(self.log, status)
        self.client = httpx.Client(
            base_url=self.url,
            timeout=REQUEST_SECONDS,
            limits=httpx.Limits(max_connections=None),
            trust_env=False,
            verify=False,  # there is no TLS here, and loading the certificates is slow
        )

    def _read_log(self) -> None:
        assert self.process.stderr
        with self.process.stderr as stream:
            for line in stream:
                self._lines.append(line)
                address = re.search(r"http://127\.0\.0\.1:\d+", line)
                if address and not self.url:
                    self.url = address.group()
                    self._settled.set()
        self._settled.set()

    def _end_process(self, patience: float) -> int:
        try:
            self.process.wait(patience)
        except subprocess.TimeoutExpired:
            self.process.kill()
        self._reader.join()
        return self.process.wait()

    @property
    def log(self) -> str:
        """Its stderr so far."""
        return "".join(self._lines)

    def get(self, path: str, **options: Any) -> httpx.Response:
        return self.client.get(path, **options)

    def post(self, path: str, body: Any, **options: Any) -> httpx.Response:
        return self.client.post(path, json=body, **options)

    def _answer(self, path: str, body: dict[str, Any]) -> Any:
        response = self.post(path, body)
        assert response.status_code == 200, response.text
        return response.json()

    def complete(self, prompt: Any, **fields: Any) -> Any:
        """The body of a completion that must succeed."""
        return self._answer("/v1/completions", {"prompt": prompt, **fields})

    def chat(self, messages: Any, **fields: Any) -> Any:
        """The body of a chat completion that must succeed. A string is one message of the user."""
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        return self._answer("/v1/chat/completions", {"messages": messages, **fields})

    def stream(self, path: str, body: dict[str, Any]) -> Iterator[Any]:
        """The chunks of a streamed answer, which must end with [DONE]."""
        with self.client.stream("POST", path, json=body | {"stream": True}) as response:
            assert response.status_code == 200, response.read()
            for line in response.iter_lines():
                if line == "data: [DONE]":
                    return
                if line.startswith("data: "):
                    yield json.loads(line.removeprefix("data: "))
        raise AssertionError("the stream ended without [DONE]")

    def stop(self) -> int:
        """Sends SIGTERM, and returns the exit status. May be called again."""
        self.client.close()
        self.process.terminate()
        return self._end_process(patience=STOP_SECONDS)

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()


def refusal(serve: Callable[..., Server], *arguments: object) -> str:
    """What a server says that must refuse to start, and not crash."""
    try:
        serve(*arguments)
    except StartError as failure:
        assert failure.status in (1, 2), failure
        return str(failure)
    raise AssertionError("the server started")
