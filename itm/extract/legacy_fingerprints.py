"""Fingerprints that distinguish a store of correct features from one that formats 1 and 2 misread.

Those formats parsed a model's directory without transformers, and hashed only its weights. Where that legacy reader
agrees with transformers, the fingerprint is still that hash, so existing stores match their model. Where it does not,
the fingerprint also covers what was misread, so that such a store is rejected and never gains incompatible vectors.
"""

import hashlib
from typing import Any

from itm.extract.hub import Snapshot
from itm.extract.model_loading import Normalization, read_image_settings
from itm.files.reading import read_json


def extend_fingerprint(fingerprint: str, detail: object) -> str:
    return hashlib.sha256(f"{fingerprint} {detail}".encode()).hexdigest()


def add_normalization(fingerprint: str, normalization: Normalization, legacy: Normalization) -> str:
    """Return `fingerprint`, extended by `normalization` if that differs from the `legacy` one."""
    if normalization.is_close(legacy):
        return fingerprint
    return extend_fingerprint(fingerprint, [f"{x:.5g}" for x in (*normalization.mean, *normalization.deviation)])


def read_legacy_image_settings(snapshot: Snapshot) -> dict[str, Any]:
    """Return preprocessor_config.json. A directory without it may be a re-saved copy, so its own settings apply."""
    path = snapshot.path / "preprocessor_config.json"
    return dict(read_json(path)) if path.is_file() else read_image_settings(snapshot)


def read_legacy_normalization(snapshot: Snapshot) -> Normalization:
    settings = read_legacy_image_settings(snapshot)
    return Normalization().with_settings({key: settings.get(key) for key in ("image_mean", "image_std")})
