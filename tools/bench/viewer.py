"""How soon `diskreplay view` shows its first page, and an episode's first frame, in Chromium."""

import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from playwright.sync_api import Browser, sync_playwright

from tools.bench.measure import folder_bytes, verdict
from tools.bench.workloads import EPISODE, small_rows, store

ROWS = 1_000_000
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
FLAGS += ["--no-first-run", "--disable-component-update", "--disable-sync"]
# Clicks something, and gives the milliseconds until a change to the target has been painted.
CLICK = """async (button, target) => {
    const changed = new Promise((done) => new MutationObserver(done).observe(
        document.querySelector(target), { childList: true, subtree: true }));
    const started = performance.now();
    button.click();
    await changed;
    await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
    return performance.now() - started;
}"""


def look_at(browser: Browser, title: str, path: Path, shown: str) -> None:
    """Each run has a cold cache and a new server, whose check goes on during the clicks."""
    print(f"\n{title}, {folder_bytes(path) / 1e9:.1f} GB, cold")
    pages, frames = [], []
    for _ in range(3):
        for name in path.iterdir():
            with name.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        page = browser.new_page(viewport={"width": 1366, "height": 768})
        command = [sys.executable, "-m", "diskreplay", "view", path, "--no-browser"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                address, printed = server.stdout.readline().strip(), time.perf_counter()
                page.goto(address, wait_until="commit")
                page.wait_for_function("() => document.querySelector('#table tbody tr')")
                page.wait_for_function("() => window.Bokeh?.documents[0]?.is_idle")
                pages.append(time.perf_counter() - printed)
                page.locator("#step", has_text="step").wait_for()
                page.wait_for_timeout(2000)
                rows = page.locator("#table tbody tr").all()
                frames += [row.evaluate(CLICK, shown) / 1e3 for row in rows[:0:-1][:8]]
            finally:
                page.close()
                server.terminate()
    verdict("seconds to the table and the plot", statistics.median(pages), at_most=1)
    verdict("seconds from a click to the first step", statistics.median(frames), at_most=0.3)


def main(folder: Path) -> None:
    random, rows = np.random.default_rng(0), small_rows(EPISODE)
    del rows["next_obs"]
    rows["camera"] = random.integers(0, 256, (EPISODE, 32, 32, 3), np.uint8)
    store(folder / "frames", rows, ROWS, output="numpy").close()
    rows = {"reward": random.normal(size=ROWS), "done": np.ones(ROWS, bool)}
    store(folder / "episodes", rows, ROWS, output="numpy").close()
    os.sync()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        look_at(browser, "1M rows of frames", folder / "frames", "#pictures")
        look_at(browser, "1M episodes of one row", folder / "episodes", "#step")
