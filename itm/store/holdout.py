"""Select images of train to serve as val where no source states a val. They return to train when one is stated."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from itertools import chain

from itm.manifests.splits import MIN_GROUPS_PER_SPLIT, get_holdout_group_count, hash_name
from itm.store.tables import CaptionTable

HOLDOUT_FRACTION = 0.1  # The fraction of the explicit train images that is held out.
MAX_HOLDOUT_IMAGE_COUNT = 1000
MIN_TRAIN_IMAGE_COUNT = 10  # Nothing is held out of a smaller train.


def select_holdout_images(
    tables: Sequence[CaptionTable],
    splits: Mapping[str, str],
    explicit_images: Set[str],
    previous_splits: Mapping[str, str],
    list_components: Callable[[Collection[str]], list[list[str]]],
) -> set[str]:
    """Return the images to hold out, in whole components and for each class separately.

    `splits` has each image's split without holdout, and `previous_splits` the split that its content had before.
    `list_components` returns the sets of images that must share a split and contain any of the given images.
    """
    val_images = [image for image, split in splits.items() if split == "val"]
    disabled_images = {image for table in tables if table.hold_out != "auto" for image in table.images}
    train_images = {image for image, split in splits.items() if split == "train"} - disabled_images
    previous_holdout = {image for image in train_images if previous_splits.get(image) == "val"}
    # A run may have trained on the images that were in train. Only a store's first val takes any, if they are explicit.
    trained_images = {
        image
        for image in train_images
        if previous_splits.get(image) == "train" and (previous_holdout or image not in explicit_images)
    }
    if not explicit_images.isdisjoint(val_images) or trained_images == train_images:
        return set()
    val_components = list_components(val_images)
    if (
        not previous_holdout
        and explicit_images.isdisjoint(train_images)
        and len(val_components) >= MIN_GROUPS_PER_SPLIT
    ):
        return set()

    has_groups = any(table.groups for table in tables)
    classes = dict(
        chain.from_iterable(zip(table.images, table.captions, strict=True) for table in tables if table.has_classes)
    )
    components_by_class = defaultdict(list)
    for component in list_components(train_images):
        components_by_class[classes.get(component[0], "")].append(component)
    holdout: set[str] = set()
    for class_name, components in components_by_class.items():
        class_images = train_images.intersection(chain(*components))
        explicit_count = len(class_images & explicit_images)
        val_sizes = [len(component) for component in val_components if classes.get(component[0], "") == class_name]
        image_count, component_count = sum(val_sizes), len(val_sizes)
        target_image_count = min(MAX_HOLDOUT_IMAGE_COUNT, round(HOLDOUT_FRACTION * explicit_count))
        if class_name:
            target_component_count = 1
        else:
            target_component_count = (
                get_holdout_group_count(len(components)) if has_groups or explicit_count else MIN_GROUPS_PER_SPLIT
            )
        is_large_enough = len(components) >= 2 * target_component_count and (
            class_name or len(class_images) >= MIN_TRAIN_IMAGE_COUNT
        )
        candidates = [
            images for images in components if class_images.issuperset(images) and trained_images.isdisjoint(images)
        ]
        max_size = HOLDOUT_FRACTION * len(class_images)
        candidates.sort(
            key=lambda images: (previous_holdout.isdisjoint(images), len(images) > max_size, hash_name(min(images)))
        )
        for images in candidates:
            is_below_target = image_count < target_image_count or component_count < target_component_count
            leaves_half_in_train = 2 * (image_count + len(images)) <= len(class_images)
            if not previous_holdout.isdisjoint(images) or (
                is_large_enough and is_below_target and leaves_half_in_train
            ):
                holdout.update(images)
                image_count, component_count = image_count + len(images), component_count + 1
    return holdout
