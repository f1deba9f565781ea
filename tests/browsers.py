"""Chromium and a static host on loopback, for the page's tests and benchmarks."""

import contextlib
import functools
import http.server
import shutil
import threading

from playwright.sync_api import sync_playwright

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@contextlib.contextmanager
def chromium():
    """The system's, or else Playwright's own."""
    installed = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=next(installed, None), args=QUIET)
        yield browser
        browser.close()


class Trouble:
    """What is wrong with a host. One that hangs does so until this is closed."""

    def __init__(self):
        self.refuses = self.hangs = False
        self.is_over = threading.Event()

    def close(self):
        self.is_over.set()


class _Files(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        trouble = self.server.trouble
        if trouble.hangs:
            trouble.is_over.wait()
        elif trouble.refuses:
            self.send_error(503)
        else:
            super().do_GET()

    def end_headers(self):
        if "public" in self.path:
            self.send_header("Access-Control-Allow-Origin", "*")
        self.send_header("Cache-Control", "no-store")
        super().end_headers()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serve(folder, trouble=None):
    """Gives the folder's address. Other origins may read only paths with `public` in them."""
    handler = functools.partial(_Files, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.trouble = trouble or Trouble()
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
