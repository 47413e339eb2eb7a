"""Run the example page in headless Chromium, on its software GPU, from a server on this machine."""

import contextlib
import functools
import http.server
import os
import re
import shutil
import signal
import subprocess
import tempfile
import threading
import urllib.parse

from tests.support import ROOT

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
_FLAGS = [
    "--headless",
    "--enable-unsafe-webgpu",
    "--use-webgpu-adapter=swiftshader",
    "--disable-gpu-watchdog",
    "--enable-logging=stderr",
    # It can reach nothing but the server.
    "--disable-background-networking",
    "--disable-component-update",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


class _Handler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextlib.contextmanager
def _serving(folder):
    handler = functools.partial(_Handler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def _stop(browser):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(browser.pid, signal.SIGKILL)


def page_text(folder, seconds=900, **fields):
    """Return what the page says with these fields. `folder` holds the models and node_modules."""
    shutil.copy(ROOT / "examples" / "browser.html", folder)
    with (
        _serving(folder) as server,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile,
    ):
        address = f"{server}/browser.html?{urllib.parse.urlencode(fields)}"
        as_root = ["--no-sandbox"] if os.geteuid() == 0 else []  # Its sandbox refuses root.
        command = [CHROMIUM, *_FLAGS, *as_root, f"--user-data-dir={profile}", address]
        with subprocess.Popen(
            command, stderr=subprocess.PIPE, errors="replace", start_new_session=True
        ) as browser:
            (timer := threading.Timer(seconds, _stop, [browser])).start()
            try:
                return _last_words(browser.stderr)
            finally:
                timer.cancel()
                _stop(browser)


def _last_words(log):
    for line in log:
        if found := re.search(r'"Finished: (\S*)"', line):
            return urllib.parse.unquote(found[1]).strip()
        print(line, end="", flush=True)
    raise AssertionError("Chromium ended, or ran out of time, before the page had finished.")
