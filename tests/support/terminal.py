"""Runs `nybble chat` at a terminal."""

import fcntl
import os
import re
import select
import signal
import subprocess
import termios

PATIENCE_SECONDS = 60


class Terminal:
    """A chat with a pseudo-terminal of its own, in a locale that does not know UTF-8."""

    def __init__(self, command):
        self.side, other_side = os.openpty()
        self.process = subprocess.Popen(
            command,
            stdin=other_side,
            stdout=other_side,
            stderr=other_side,
            env=os.environ | {"TERM": "xterm", "LC_ALL": "C", "EDITRC": os.devnull},
            start_new_session=True,
            preexec_fn=self.take_terminal,
        )
        os.close(other_side)

    @staticmethod
    def take_terminal():
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    def type(self, keys, until=rb"\n> $"):
        """Returns what is shown in response."""
        os.write(self.side, keys.encode())
        shown = b""
        while not re.search(until, shown):
            assert select.select([self.side], [], [], PATIENCE_SECONDS)[0], shown
            shown += os.read(self.side, 65536)
        return shown.decode(errors="replace").replace("\r\n", "\n")

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self.side)
