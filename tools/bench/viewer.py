"""How soon `diskreplay view` shows its first page, and an episode's first frame, in Chromium."""

import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from playwright.sync_api import Browser, sync_playwright

from diskreplay import Field, ReplayBuffer
from tools.bench.measure import duration, evict, folder_bytes, verdict
from tools.bench.workloads import EPISODE, small_rows, store

ROWS = 1_000_000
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


@contextmanager
def chromium() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


def look_at(browser: Browser, title: str, path: Path, cold: bool = False) -> None:
    """Each run has a new server, whose check of the whole store goes on during the clicks."""
    print(f"\n{title}, {folder_bytes(path) / 1e9:.1f} GB{', cold' * cold}")
    starts, tables, pages, frames, sorts = [], [], [], [], []
    for _ in range(3):
        evict(*(path.iterdir() if cold else ()))
        page = browser.new_page(viewport={"width": 1366, "height": 768})
        command = [sys.executable, "-m", "diskreplay", "view", path, "--no-browser"]
        started = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                address, printed = server.stdout.readline().strip(), time.perf_counter()
                page.goto(address, wait_until="commit")
                page.wait_for_function("() => document.querySelector('#table tbody tr')")
                tables.append(time.perf_counter() - printed)
                page.wait_for_function("() => window.Bokeh?.documents[0]?.is_idle")
                starts.append(printed - started)
                pages.append(time.perf_counter() - printed)
                page.locator("#step", has_text="step").wait_for()
                page.wait_for_timeout(2000)
                rows = page.locator("#table tbody tr").all()
                shown = "#pictures" if page.locator("#pictures img").count() else "#step"
                frames += [row.evaluate(CLICK, shown) / 1e3 for row in rows[:0:-1][:8]]
                heading = page.locator("th button", has_text="return")
                sorts.append(heading.evaluate(CLICK, "#table tbody") / 1e3)
            finally:
                page.close()
                server.terminate()
    print(f"  imports, until the address is printed: {duration(statistics.median(starts))}")
    print(f"  from there to the table: {duration(statistics.median(tables))}")
    verdict("from there to the table and the plot, s", statistics.median(pages), at_most=1)
    verdict("from a click to the first step, s", statistics.median(frames), at_most=0.3)
    print(f"  the slowest of {len(frames)} clicks: {duration(max(frames))}")
    print(f"  sorting by return: {duration(statistics.median(sorts))}", flush=True)


def frame_store(path: Path, side: int) -> Path:
    """A million rows, each with a frame of noise."""
    rows = small_rows(EPISODE)
    del rows["next_obs"]
    rows["camera"] = np.random.default_rng(0).integers(0, 256, (EPISODE, side, side, 3), np.uint8)
    store(path, rows, ROWS, output="numpy").close()
    os.sync()
    return path


def robot_store(path: Path) -> Path:
    """Two cameras, one of them video, and a depth map: a blocky texture that slides past."""
    random, length = np.random.default_rng(0), 40
    texture = random.integers(0, 256, (60, 90, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    frames = np.stack([texture[:, step : step + 640] for step in range(length)])
    obs = {"front": frames, "wrist": frames[:, ::-1], "depth": frames[..., 0].astype(np.uint16)}
    with ReplayBuffer(path, fields={"obs/wrist": Field(compress="video")}) as buffer:
        for _ in range(10):
            action, done = random.random((length, 14)), np.arange(length) == length - 1
            buffer.extend(obs=obs, action=action, reward=action[:, 0], done=done)
    return path


def main(folder: Path) -> None:
    rows = {"reward": np.random.default_rng(0).normal(size=ROWS), "done": np.ones(ROWS, bool)}
    store(folder / "episodes", rows, ROWS, output="numpy").close()
    with chromium() as browser:
        look_at(browser, "1M rows of frames", frame_store(folder / "frames", 32), cold=True)
        shutil.rmtree(folder / "frames")
        look_at(browser, "Three 640 x 480 pictures a row", robot_store(folder / "robot"), cold=True)
        look_at(browser, "1M episodes of one row", folder / "episodes")
