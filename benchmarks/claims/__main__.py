"""python -m benchmarks.claims WORK SIZE [EXPERIMENT...]. An experiment with saved metrics is skipped."""

import argparse
import logging
from pathlib import Path

from benchmarks.claims.experiments import EXPERIMENTS, SIZES, list_planned_experiments
from benchmarks.claims.running import Workspace

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="the directory for the stores and runs")
    parser.add_argument("size", choices=SIZES)
    parser.add_argument("experiments", nargs="*", help=f"any of {', '.join(EXPERIMENTS)}; by default, all of SIZE")
    parser.add_argument(
        "--flickr8k", type=Path, help="the directory with images/, Flickr8k.token.txt and the split lists"
    )
    options = parser.parse_args()
    if unknown_names := set(options.experiments) - set(EXPERIMENTS):
        parser.error(f"unknown experiments: {', '.join(sorted(unknown_names))}")
    if SIZES[options.size].dataset == "flickr8k" and not options.flickr8k:
        parser.error(f"size={options.size} requires --flickr8k")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("itm").setLevel(logging.INFO)
    workspace = Workspace(options.work, options.flickr8k)
    for name in options.experiments or list_planned_experiments(options.size):
        workspace.run_experiment(options.size, name)
