"""The learning rate of each step."""

import math

from itm.runs.config import TrainSettings


def compute_learning_rate(settings: TrainSettings, step: int, steps_per_epoch: int) -> float:
    """Return the learning rate of `step`, which is counted from 0."""
    peak = settings.learning_rate * min(1, (step + 1) / max(1, settings.lr_warmup_epochs * steps_per_epoch))
    if settings.decay_every:
        return peak * 0.1 ** (step // (steps_per_epoch * settings.decay_every))
    return peak * (1 + math.cos(math.pi * step / (settings.epochs * steps_per_epoch))) / 2


def describe_schedule(settings: TrainSettings, steps_per_epoch: int) -> str:
    warm_up = f"a warm-up of {settings.lr_warmup_epochs:g} epochs and " if settings.lr_warmup_epochs else ""
    decay = f"a tenfold decay every {settings.decay_every:g} epochs" if settings.decay_every else "a cosine decay"
    return (
        f"{settings.epochs} epochs of {steps_per_epoch:,} steps, batch size {settings.batch_size}, "
        f"learning rate {settings.learning_rate:g} with {warm_up}{decay}"
    )
