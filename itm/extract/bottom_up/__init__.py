"""The bottom-up attention detector: a ResNet-101 Faster R-CNN trained on Visual Genome."""

from itm.extract.bottom_up.detector import BottomUp

__all__ = ["BottomUp"]
