"""A host of images on loopback, which can also redirect, stall, drip and never end."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.path, self.headers))
        name, _, rest = self.path[1:].partition("/")
        if name in ("to", "loop"):
            self.answer(302, b"moved", Location=unquote(rest) or "/loop", **{"Set-Cookie": "a=b"})
        elif name == "silent":
            self.server.closing.wait()
        elif name in ("endless", "drip"):
            self.answer(200, b"")
            with suppress(OSError):
                while not self.server.closing.wait(0.05 if name == "drip" else 0):
                    self.wfile.write(b"x" * (100 if name == "drip" else 10**5))
            self.server.hung_up.set()
        elif name == "short":
            self.answer(200, self.server.body, **{"Content-Length": len(self.server.body) + 1})
        else:
            self.answer(
                200 if name == "image" else 404,
                self.server.body,
                **{"Content-Length": len(self.server.body)},
            )

    def answer(self, status, body, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(body):
    """Serves the bytes as /image."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.closing = [], threading.Event()
        server.body, server.hung_up = body, threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.other_url = f"http://localhost:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


def redirect(site, target):
    return f"{site.url}/to/{quote(target, safe='')}"
