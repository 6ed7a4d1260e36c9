"""Small feature sources in other projects' formats, written with numpy alone."""

import base64
import json

import numpy as np


def make_features(count, seed=0, regions=36, width=8):
    """Return random features that float16 represents exactly."""
    return np.random.default_rng(seed).random((count, regions, width)).astype(np.float16).astype(np.float32)


def make_boxes(count, seed=0, regions=36):
    """Return random boxes within an image of 200 x 100 pixels."""
    corner = np.random.default_rng(seed).random((count, regions, 2)) * [100, 50]
    return np.concatenate([corner, corner + np.array([100, 50])], axis=-1).astype(np.float32)


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def write_scan_split(directory, split, ims, *, repeat=1, ids=None, with_boxes=False):
    directory.mkdir(parents=True, exist_ok=True)
    np.save(directory / f"{split}_ims.npy", ims.repeat(repeat, 0))
    write_lines(
        directory / f"{split}_caps.txt", [f"a {split} photo {i} , take {n}" for i in range(len(ims)) for n in range(5)]
    )
    if ids is not None:
        write_lines(directory / f"{split}_ids.txt", np.repeat(ids, repeat))
    if with_boxes:
        np.save(directory / f"{split}_ims_bbx.npy", make_boxes(len(ims)).repeat(repeat, 0))
        np.save(directory / f"{split}_ims_size.npy", np.array([{"image_w": 200, "image_h": 100}] * len(ims) * repeat))
    return directory


def write_scan_directory(directory, *, with_ids=False, with_boxes=False, width=8):
    """Write 6 train, 2 dev and 3 test images. As in SCAN's archive, dev and test repeat each row five times."""
    for split, start, count, repeat in (("train", 0, 6, 1), ("dev", 6, 2, 5), ("test", 8, 3, 5)):
        ids = range(start, start + count) if with_ids else None
        write_scan_split(
            directory, split, make_features(count, start, width=width), repeat=repeat, ids=ids, with_boxes=with_boxes
        )
    if with_ids:
        (directory / "id_mapping.json").write_text(json.dumps({i: f"photo{i}.jpg" for i in range(11)}))
    return directory


def encode_base64(array):
    return base64.b64encode(np.ascontiguousarray(array)).decode()


def format_tsv_row(name, values, row_boxes=None, confidences=None, size=(200, 100)):
    """Format the original tool's six columns or, with `confidences`, LXMERT's ten."""
    count, (width, height) = len(values), size
    tail = [
        count,
        encode_base64(make_boxes(1, regions=count)[0] if row_boxes is None else row_boxes),
        encode_base64(values),
    ]
    if confidences is None:
        return "\t".join(map(str, [name, width, height, *tail]))
    labels = [encode_base64(np.arange(count, dtype=np.int64)), encode_base64(np.float32(confidences))] * 2
    return "\t".join(map(str, [name, height, width, *labels, *tail]))


def write_tsv(path, values, names=None):
    write_lines(
        path, [format_tsv_row(name, row) for name, row in zip(names or range(1, len(values) + 1), values, strict=True)]
    )
    return path
