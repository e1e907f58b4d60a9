"""Runs benchmarks, each in a process of its own: `python -m tools.bench [NAME ...]`."""

import argparse
import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

# In the order of docs/benchmarks.md.
NAMES = ["sampling", "writing", "loops", "views", "loader", "frames", "cameras", "graphs"]
NAMES += ["revising", "sb3", "importing", "merging", "viewer", "starting"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {NAMES}; all by default")
parser.add_argument("--folder", type=Path, help="scratch space, on the disk to measure")
arguments = parser.parse_args()
if unknown := set(arguments.names) - set(NAMES):
    parser.error(f"there is no benchmark {sorted(unknown)}")
os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
if len(arguments.names) == 1:
    import diskreplay  # Only now, so that NumPy sees those variables.

    diskreplay.set_num_threads(1)  # The peers read on one thread.
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        importlib.import_module(f"tools.bench.{arguments.names[0]}").main(Path(folder))
else:
    place = ["--folder", str(arguments.folder)] if arguments.folder else []
    for name in arguments.names or NAMES:
        print(f"\n=== {name}", flush=True)
        subprocess.run([sys.executable, "-m", "tools.bench", name, *place], check=True)
