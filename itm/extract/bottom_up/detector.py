"""`--detector bottom-up`. This module loads without detectron2, so that weights can be fetched anywhere."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image

from itm.device import DeviceConfig
from itm.errors import ItmError, format_count
from itm.extract.bottom_up.preprocessing import PreparedImage, prepare_image
from itm.extract.bottom_up.time_estimate import estimate_seconds_per_image, format_duration
from itm.extract.bottom_up.weights import PUBLISHED_WEIGHTS, locate_weights, read_weights
from itm.extract.detector import Detector, Regions
from itm.extract.detectron2_import import import_detectron2


@dataclass(frozen=True)
class BottomUpSettings:
    short_side: int = 600  # An image's short side is resized to this,
    long_side: int = 1000  # or to less if its long side would exceed this.
    proposals: int = 300  # The maximum number of boxes that res5 encodes, of which 36 are selected.

    def __post_init__(self) -> None:
        if not 32 <= self.short_side <= self.long_side <= 4096:
            raise ItmError(
                f"short_side={self.short_side} and long_side={self.long_side} are invalid. "
                "Set both from 32 to 4096, with short_side no greater than long_side."
            )
        if not 1 <= self.proposals <= 6000:
            raise ItmError(f"proposals={self.proposals} is out of range. Set it from 1 to 6000; the standard is 300.")


class BottomUp(Detector):
    Settings = BottomUpSettings
    default_weights = PUBLISHED_WEIGHTS
    min_side = 2000  # Images below 144 megapixels are decoded at full size, as in the authors' code.

    def __init__(
        self, weights: str, settings: BottomUpSettings, hardware: DeviceConfig, revision: str | None = None
    ) -> None:
        import_detectron2()
        from itm.extract.bottom_up.model import FasterRcnn
        from itm.extract.bottom_up.network import Network

        self.settings = settings
        self.hardware = hardware
        with _add_download_hint():
            path, self.revision = locate_weights(weights, revision)
            checkpoint = read_weights(path)
            network = Network.from_checkpoint(checkpoint)
        self.fingerprint = checkpoint.compute_fingerprint()
        del checkpoint  # so that each tensor is freed as its folded form replaces it
        self.model = FasterRcnn(network, hardware)
        if hardware.device.type == "cuda":  # While one thread selects boxes on the host, the other keeps the GPU busy.
            self.batch_size, self.thread_count = 32, 2
            torch.cuda.synchronize(hardware.device)  # The threads' streams do not wait for the weights by themselves.

    @classmethod
    def download(cls, weights: str) -> Path:
        with _add_download_hint():
            return locate_weights(weights, retry=True)[0]

    def prepare(self, image: Image.Image) -> PreparedImage:
        return prepare_image(image, self.model.variant, self.settings.short_side, self.settings.long_side)

    def detect(self, prepared: Sequence[PreparedImage]) -> list[Regions]:
        self.hardware.trim_caches()
        with self.hardware.use_thread_stream():
            return self.model.detect_regions(prepared, self.settings.proposals)

    def describe_time_estimate(self, image_count: int) -> str | None:
        if self.hardware.device.type != "cpu":
            return None
        width = min(self.settings.short_side * 4 // 3, self.settings.long_side)
        image_seconds = estimate_seconds_per_image(width * width * 3 // 4, self.settings.proposals, self.hardware.dtype)
        return (
            f"On this CPU, bottom-up will take about {format_duration(image_seconds * image_count)} "
            f"for {format_count(image_count, 'image')}. "
            "Without a GPU, --detector siglip is many times faster."
        )


@contextmanager
def _add_download_hint() -> Iterator[None]:
    try:
        yield
    except ItmError as error:
        raise ItmError(
            f"{error}\nPass --weights the path or URL of bua-caffe-frcn-r101-k36.pth (see "
            "https://github.com/MILVLG/bottom-up-attention.pytorch) or of faster_rcnn_from_caffe.pkl (see "
            "https://github.com/airsplay/py-bottom-up-attention). Or use another detector:\n"
            "  itm extract-images IMAGES --out STORE --detector siglip"
        ) from error
