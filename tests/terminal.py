"""A real pseudo-terminal, read through an emulator. It needs Linux or macOS."""

import contextlib
import os
import re
import select
import struct
import sys

import pyte
from harness import WHYOOM
from jobs import started, wait_until

if sys.platform != "win32":
    import fcntl
    import termios


class Terminal:
    def __init__(self, columns, lines):
        self.outer, self.inner = os.openpty()
        self.screen = pyte.Screen(columns, lines)
        self.stream, self.output = pyte.ByteStream(self.screen), b""
        self.resize(columns, lines)

    def resize(self, columns, lines):
        self.screen.resize(lines, columns)
        fcntl.ioctl(self.inner, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))

    def text(self):
        while select.select([self.outer], [], [], 0)[0]:
            self.output += (more := os.read(self.outer, 1 << 16))
            self.stream.feed(more)
        return "\n".join(self.screen.display).replace("\xa0", " ")

    def wait_for(self, pattern):
        wait_until(lambda: re.search(pattern, self.text()), self.text)

    def is_raw(self):
        return not termios.tcgetattr(self.inner)[3] & termios.ECHO

    @contextlib.contextmanager
    def watching(self, *arguments):
        own = dict.fromkeys(["stdin", "stdout", "stderr"], self.inner)
        own |= {"start_new_session": True, "env": {"TERM": "xterm-256color", "NO_COLOR": ""}}
        own["preexec_fn"] = lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        with started(*WHYOOM, "watch", *arguments, **own) as process:
            yield process
