"""Full-size bottom-up checkpoints with the seeded random weights from which the golden outputs were computed."""

import json
import math
import pickle
import zlib
from functools import cache

import numpy as np
import torch

ANCHORS = "proposal_generator.anchor_generator.cell_anchors.0"


def _generate_noise(key, shape):
    return np.random.RandomState(zlib.crc32(key.encode())).uniform(-1, 1, shape)


@cache  # The variants have most tensors in common.
def _generate_tensor(key, shape):
    *_, layer, kind = key.split(".")
    noise = _generate_noise(key, shape)
    if kind == "running_var":
        values = (2 + noise) / 200
    elif (layer, kind) == ("norm", "weight"):
        values = (4 + noise) / (160 if ".conv3." in key else 40)
    elif noise.ndim == 1:
        values = noise / 50
    else:
        gain = (
            1 / 64 if ".stem." in key else {"objectness_logits": 2, "anchor_deltas": 0.7, "cls_score": 16}.get(layer, 1)
        )
        noise -= noise.mean(tuple(range(1, noise.ndim)), keepdims=True)
        values = noise * (gain * math.sqrt(6 / noise[0].size))
    return values.astype(np.float32)


def read_shapes(golden_directory, name):
    return {
        key: tuple(shape) for key, shape in json.loads((golden_directory / f"keys-{name}.json").read_text()).items()
    }


def generate_arrays(golden_directory, name):
    """Generate the weights of `name` (airsplay, unc-nlp or milvlg-caffe) from its key table in `golden_directory`."""
    arrays = {key: _generate_tensor(key, shape) for key, shape in read_shapes(golden_directory, name).items()}
    arrays[ANCHORS] = np.load(golden_directory / f"{name}.npz")["cell_anchors"]
    key = "roi_heads.box_predictor.cls_score.bias"
    arrays[key] = arrays[key].copy()
    arrays[key][0 if name == "milvlg-caffe" else -1] = 10  # the background
    return arrays


def write_checkpoint(golden_directory, name, path):
    """Write the weights of `name` to `path`, in the file format that this project publishes."""
    arrays = generate_arrays(golden_directory, name)
    if name == "airsplay":
        with path.open("wb") as file:
            pickle.dump({"model": arrays, "__author__": "itm tests"}, file, protocol=4)
        return path
    tensors = {key: torch.from_numpy(array) for key, array in arrays.items()}
    if name == "unc-nlp":
        tensors["backbone.stem.conv1.norm.num_batches_tracked"] = torch.tensor(0)
        torch.save(tensors, path, _use_new_zipfile_serialization=False)
    else:
        torch.save({"model": tensors}, path)
    return path


def clear_cache():
    _generate_tensor.cache_clear()
