"""python -m benchmarks.accuracy FLICKR8K UCM WORK [EXPERIMENT...]. Completed experiments are skipped."""

import argparse
import logging
from pathlib import Path

from benchmarks.accuracy.experiments import EXPERIMENTS, Workspace
from benchmarks.accuracy.page import write_page

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "flickr8k", type=Path, help="the directory with images/, Flickr8k.token.txt and the split lists"
    )
    parser.add_argument("ucm", type=Path, help="the directory with images/ and captions.csv")
    parser.add_argument("work", type=Path, help="the directory for the stores and runs")
    parser.add_argument(
        "experiments", nargs="*", help=f"any of {', '.join(EXPERIMENTS)}; by default, run all and write the page"
    )
    options = parser.parse_args()
    if unknown_names := set(options.experiments) - set(EXPERIMENTS):
        parser.error(f"unknown experiments: {', '.join(sorted(unknown_names))}")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("itm").setLevel(logging.INFO)
    workspace = Workspace(options.flickr8k, options.ucm, options.work)
    for name in options.experiments or EXPERIMENTS:
        workspace.get_or_run_experiment(name)
    if not options.experiments:
        write_page(workspace, Path(__file__).parents[2] / "docs")
