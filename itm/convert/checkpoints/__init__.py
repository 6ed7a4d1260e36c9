"""Import of the authors' checkpoints and vocabularies, with parameter names mapped to those of itm's models."""

from itm.convert.checkpoints.reader import Checkpoint, read_checkpoint, read_vocabulary

__all__ = ["Checkpoint", "read_checkpoint", "read_vocabulary"]
