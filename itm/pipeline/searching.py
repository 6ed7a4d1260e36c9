"""`itm.load`, which opens a model and a store for search. An image directory gets a store in the user's cache."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from itm.config import Overrides, to_json_dict
from itm.device import select_device
from itm.errors import ItmError
from itm.extract.dual.spec_cache import load_model_spec
from itm.extract.dual.vision import Siglip
from itm.extract.hub import fetch_model, to_portable_reference
from itm.files.reading import has_keys
from itm.patterns import Patterns, parse_patterns
from itm.pipeline.directory_sync import DirectorySync
from itm.progress import log
from itm.runs.model import Model
from itm.runs.packing import UNLOCATED
from itm.runs.paths import resolve_model_path
from itm.search import Searcher
from itm.search.name_filter import NameFilter
from itm.store import Extractor, is_store
from itm.store.dataset import Dataset
from itm.store.directory_cache import list_cached_extractors


def load(
    run: str | Path,
    store: str | Path | None = None,
    *,
    photos: str | Path | None = None,
    within: Patterns = (),
    exclude: Patterns = (),
    weights: str | Path | None = None,
    device: str | None = None,
    precision: str = "auto",
    settings: Overrides | None = None,
) -> Searcher:
    """Open `run`, which is a run, a dual encoder's store, or an image directory to index with `weights` (SigLIP 2).

    `store` is the store to search, by default the model's own. If it is an image directory, it is indexed with the
    model's detector. Only the images that match a glob of `within` and none of `exclude` are returned, and a
    directory's excluded images are not indexed. `photos` is where a store's images are, if they have moved.
    """
    path, hardware = resolve_model_path(run), select_device(device, precision)
    weights = to_portable_reference(str(weights)) if weights else None
    if not path.exists():
        raise ItmError(f"{run} does not exist. Give a run, a dual encoder's store, or an image directory.")
    sync, image_directory = None, Path(store) if store and _is_image_directory(Path(store)) else None
    exclude = parse_patterns(exclude)
    if _is_image_directory(path):
        sync = DirectorySync(path, exclude, partial(_resolve_dual_encoder, weights), hardware)
    elif weights and not image_directory:
        raise ItmError(f"{run} has its own weights. Omit --weights, which applies only to an image directory.")
    model = Model(sync.store if sync else path, hardware, settings)
    if image_directory:
        sync = DirectorySync(image_directory, exclude, partial(_resolve_image_extractor, model, weights), hardware)
        store = sync.store
    name_filter = NameFilter(parse_patterns(within), exclude)
    if sync and (image_directory or not store):
        name_filter = replace(name_filter, exclude=())  # The index does not contain the excluded images.
    elif exclude:
        images = Dataset(store or model.find_training_store()).images
        name_filter = name_filter.resolve_exclusions(images, Path(photos) if photos else None, images.names)
    searcher = Searcher(model, store, photos, sync.update if sync else lambda force=False: None, name_filter)
    log.info(f"Using {searcher.model.name} on {searcher.hardware}")
    return searcher


def _is_image_directory(path: Path) -> bool:
    """Return whether `path` is a directory that is neither a store nor a run.

    Other programs also write a `run.json`. A run's has itm's keys or, if it is corrupt, is next to checkpoints.
    """
    if not path.is_dir() or is_store(path) or has_keys(path / "run.json", "format", "recipe"):
        return False
    # The pattern matches best and last.
    return not ((path / "run.json").is_file() and any(path.glob("*/*st.safetensors")))


def _resolve_dual_encoder(weights: str | None) -> Extractor:
    """Return the extractor for `weights`. A Hub model stays at the revision that indexed earlier directories."""
    weights = weights or Siglip.default_weights
    revision = next(
        (cached.revision for cached in list_cached_extractors().values() if cached.weights == weights), None
    )
    snapshot = fetch_model(weights, revision)
    fingerprint = load_model_spec(snapshot, weights)[0].fingerprint
    return Extractor("siglip", fingerprint, to_json_dict(Siglip.Settings()), weights, snapshot.revision)


def _resolve_image_extractor(model: Model, weights: str | None) -> Extractor:
    """Return the image extractor of `model`. `weights` is its location, for a pack that does not record one."""
    extractor = model.config.images
    if extractor.imported:
        raise ItmError(
            f"{model.path} was made for imported features, whose extractor is unknown, so it cannot index a "
            "directory. Give --store a store of such features."
        )
    if extractor.has_other_weights(weights):
        return replace(extractor, weights=weights, revision=None)
    if extractor.weights != UNLOCATED:
        return extractor
    if cached := next((other for other in list_cached_extractors().values() if other == extractor), None):
        return cached
    raise ItmError(
        f"{model.path} needs {extractor}, which it cannot download. "
        "Get that model from the author, and give it as --weights."
    )
