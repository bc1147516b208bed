"""Rules for clipping, skipping and loss scaling, to pass to `Step`."""

from truestep.policies._adaptive import AdaGC, AutoClip, ZClip
from truestep.policies._fixed import AGC, Norm, Value
from truestep.policies._loss_scale import LossScale
from truestep.policies._spikes import Spikes

__all__ = ["AGC", "AdaGC", "AutoClip", "LossScale", "Norm", "Spikes", "Value", "ZClip"]
