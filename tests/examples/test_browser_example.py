"""Drives examples/browser in headless Chromium, over the DevTools pipe."""

import contextlib
import functools
import http.server
import json
import os
import select
import shutil
import signal
import subprocess
import threading
import time

import gymnasium as gym
import numpy as np
import pytest

import rebuild
from tests.support import webassembly
from tests.support.paths import EXAMPLES

pytestmark = pytest.mark.slow

PAGE = EXAMPLES / "browser"
PATIENCE_SECONDS = 120
FLAGS = (
    "--headless", "--remote-debugging-pipe", "--disable-gpu", "--disable-quic", "--no-first-run",
    "--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)  # fmt: skip


def require(found, advice):
    if not found:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(advice)
    return found


@contextlib.contextmanager
def serving(folder):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


@contextlib.contextmanager
def browsing(chromium, url, profile):
    """Gives a function that evaluates JavaScript in the page."""
    flags = [*FLAGS, f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]
    # Chromium reads commands from descriptor 3 and answers on 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >&2', "sh", chromium, *flags]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command, **pipes, start_new_session=True) as browser:

        def receive():
            message = b""
            while not message.endswith(b"\0"):
                assert select.select([browser.stdout], [], [], PATIENCE_SECONDS)[0], "Chromium is silent"
                byte = browser.stdout.read(1)
                assert byte, "Chromium has ended"
                message += byte
            return json.loads(message[:-1])

        def call(method, session=None, **params):
            message = {"id": 1, "method": method, "params": params, **(session or {})}
            browser.stdin.write(json.dumps(message).encode() + b"\0")
            while "id" not in (answer := receive()):
                pass
            return answer.get("result", {})

        try:
            session = call("Target.attachToTarget", flatten=True, **call("Target.createTarget", url=url))
            yield (
                lambda code: call("Runtime.evaluate", session, expression=code).get("result", {}).get("value")
            )
        finally:
            os.killpg(browser.pid, signal.SIGKILL)


def return_in_gymnasium(policy, angle):
    env = gym.make("Pendulum-v1")
    env.reset(seed=0)
    env.unwrapped.state = np.array([angle, 0.0])
    obs, total = np.float32([np.cos(angle), np.sin(angle), 0]), 0.0
    for _ in range(200):
        obs, reward, *_ = env.step(policy.predict(obs)[0])
        total += reward
    return total


def test_the_pendulum_ends_upright_with_each_export(tmp_path):
    chromium = require(shutil.which("chromium") or shutil.which("chromium-browser"), "needs chromium on PATH")
    require((PAGE / "node_modules/onnxruntime-web").is_dir(), "needs `npm install` in examples/browser")
    site = shutil.copytree(PAGE, tmp_path / "site", ignore=shutil.ignore_patterns("node_modules", "policy.*"))
    (site / "node_modules").symlink_to(PAGE / "node_modules")
    policy = rebuild.extract(EXAMPLES / "sbx_td3.zip")
    policy.export(site / "policy.onnx")
    policy.export(tmp_path / "policy_c", "c")
    webassembly.build(tmp_path / "policy_c", site / "policy.wasm")
    # Else the episode would take its ten seconds of real time.
    with (site / "index.html").open("a") as page:
        page.write("<script>setTimeout = (then) => queueMicrotask(then)</script>")
    expected = return_in_gymnasium(policy, 3.0)

    with serving(site) as url, browsing(chromium, url, tmp_path / "profile") as evaluate:

        def text(panel, part):
            return evaluate(f"document.querySelector('#{panel} .{part}')?.textContent") or ""

        deadline = time.monotonic() + PATIENCE_SECONDS
        for panel in ("wasm", "onnx"):
            while not text(panel, "status").startswith(("The episode is over", "Failed")):
                assert time.monotonic() < deadline, panel
                time.sleep(0.1)
            assert (text(panel, "status"), text(panel, "step")) == ("The episode is over.", "200")
            assert abs(float(text(panel, "angle"))) < 15
            # Also shows that it began hanging down, and that the page's physics are Gymnasium's.
            assert float(text(panel, "return")) == pytest.approx(expected, abs=1)
