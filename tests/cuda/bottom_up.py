"""The device check of the bottom-up detector. A complete `extract-images` with it would take the simulator minutes."""

from benchmarks.checks import check_device
from itm.device import select_device

if __name__ == "__main__":
    print(*check_device(select_device("cuda"), "bottom-up"))
