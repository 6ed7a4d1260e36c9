"""Times an epoch of `itm.FeatureDataset` and of a plain h5py dataset: `python -m benchmarks.feature_dataset STORE`."""

import argparse
import statistics
import time
from pathlib import Path

import h5py
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

import itm

type Item = tuple[Tensor, Tensor, Tensor, int]


class H5pyDataset(Dataset[Item]):
    """Reads each pair's regions, boxes and token states with h5py, from files that each worker opens once."""

    def __init__(self, store: Path, pairs: list[tuple[str, str, int]]) -> None:
        self.pairs, self.columns = pairs, dict[tuple[Path, str], h5py.Dataset]()
        self.image_rows, self.token_spans = {}, {}
        for path in store.glob("images/*.h5"):
            with h5py.File(path) as file:
                self.image_rows |= {name: (path, row) for row, name in enumerate(file["names"].asstr()[:])}
        for path in store.glob("text/*.h5"):
            with h5py.File(path) as file:
                starts, texts = file["starts"][:].tolist(), file["texts"].asstr()[:]
                self.token_spans |= {text: (path, slice(*starts[row : row + 2])) for row, text in enumerate(texts)}

    def __len__(self) -> int:
        return len(self.pairs)

    def read_rows(self, column: str, path: Path, rows: int | slice) -> Tensor:
        if (path, column) not in self.columns:
            self.columns[path, column] = h5py.File(path)[column]
        return torch.from_numpy(self.columns[path, column][rows])

    def __getitem__(self, index: int) -> Item:
        image_name, text, image_id = self.pairs[index]
        features, boxes = (self.read_rows(column, *self.image_rows[image_name]) for column in ("features", "boxes"))
        return features, boxes, self.read_rows("states", *self.token_spans[text]), image_id

    @staticmethod
    def collate(items: list[Item]) -> tuple[Tensor, ...]:
        features, boxes, tokens, image_ids = map(list, zip(*items, strict=True))
        lengths = torch.tensor(list(map(len, tokens)))
        return torch.stack(features), torch.stack(boxes), pad_sequence(tokens, True), lengths, torch.tensor(image_ids)


def time_epoch(loader: DataLoader) -> float:
    start_time = time.perf_counter()
    for _ in loader:
        pass
    return time.perf_counter() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path)
    parser.add_argument("--workers", type=int, nargs="+", default=[0, 2])
    parser.add_argument("--epochs", type=int, default=6)
    arguments = parser.parse_args()
    for worker_count in arguments.workers:
        dataset = itm.FeatureDataset(arguments.store, "train")
        reference = H5pyDataset(arguments.store, [(pair.image_name, pair.text, pair.image_id) for pair in dataset])
        options = {"shuffle": True, "num_workers": worker_count, "persistent_workers": worker_count > 0}
        loaders = [DataLoader(source, 128, collate_fn=source.collate, **options) for source in (dataset, reference)]
        first_epoch, *later_epochs = ([time_epoch(loader) for loader in loaders] for _ in range(arguments.epochs))
        for index, name in enumerate(("FeatureDataset", "h5py")):
            median = statistics.median(seconds[index] for seconds in later_epochs)
            print(f"{name}, {worker_count} workers: first epoch {first_epoch[index]:.2f} s, later {median:.2f} s")


if __name__ == "__main__":
    main()
