"""The viewer on 1M rows of frames that take 1.3 times the RAM, in the scratch folder."""

import math
from pathlib import Path

from tools.bench.beyond_ram import RAM
from tools.bench.viewer import ROWS, chromium, frame_store, look_at


def main(folder: Path) -> None:
    path = frame_store(folder / "store", math.isqrt(int(1.3 * RAM / ROWS / 3)) + 1)
    with chromium() as browser:
        look_at(browser, f"1M rows of frames, with {RAM / 1e9:.0f} GB of RAM", path, cold=True)
