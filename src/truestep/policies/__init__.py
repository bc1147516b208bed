"""Rules for clipping, skipping and loss scaling, to pass to `Step`."""

from truestep.policies._loss_scale import LossScale

__all__ = ["LossScale"]
