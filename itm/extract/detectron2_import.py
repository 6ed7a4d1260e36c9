"""Importing detectron2, which calls a function that torch no longer has."""

from contextlib import AbstractContextManager
from importlib import import_module
from unittest.mock import patch

from itm.errors import ItmError


def disable_torchscript() -> AbstractContextManager[object]:
    """Return the context for importing detectron2, in which `torch.jit.script` leaves a function as it is."""
    return patch("torch.jit.script", lambda function: function, create=True)


def import_detectron2() -> None:
    """Import detectron2's layers, or raise an `ItmError` that gives the installation commands."""
    try:
        with disable_torchscript():
            import_module("detectron2.modeling")
    except Exception as error:  # A build for another torch version fails with one of several exception types.
        raise ItmError(
            f"--detector bottom-up requires detectron2, which cannot be imported ({error}). "
            "In a clone of itm, run `pip install ./tools/detectron2`, which needs no compiler. For upstream's build, "
            "run `pip install --no-build-isolation git+https://github.com/facebookresearch/detectron2.git`. "
            "Or pass --detector siglip."
        ) from error


def can_import_detectron2() -> bool:
    try:
        import_detectron2()
    except ItmError:
        return False
    return True
