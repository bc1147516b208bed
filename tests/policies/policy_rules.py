"""The clipping rules written out again on whole tensors, as the policies' oracle. Each clips a model in place."""

import fnmatch
import math

import numpy as np
import torch

from truestep import policies


def gradients(model):
    return {name: param.grad for name, param in model.named_parameters() if param.grad is not None}


def total(grads):
    return math.hypot(*(grad.norm().item() for grad in grads))


def shrink(grads, limit):
    grads = list(grads)
    norm = total(grads)
    for grad in grads if norm > limit else ():
        grad.mul_(limit / (norm + 1e-6))


def by_norm(limit, p):
    return lambda model: torch.nn.utils.clip_grad_norm_(model.parameters(), limit, p)


def by_value(limit):
    return lambda model: torch.nn.utils.clip_grad_value_(model.parameters(), limit)


def by_groups(limits):
    def clip(model):
        left = gradients(model)
        for pattern, limit in limits.items():
            shrink([left.pop(name) for name in fnmatch.filter(left, pattern)], limit)

    return clip


def by_unit(ratio):
    def norms(tensor):
        return tensor.norm() if tensor.ndim < 2 else tensor.norm(dim=tuple(range(1, tensor.ndim)), keepdim=True)

    def clip(model):
        for param in (param for param in model.parameters() if param.grad is not None):
            param.grad.mul_((ratio * norms(param.detach()).clamp(min=1e-3) / norms(param.grad)).clamp(max=1))

    return clip


def by_percentile(percentile):
    history = []

    def clip(model):
        history.append(total(gradients(model).values()))
        shrink(gradients(model).values(), np.percentile(history, percentile))

    return clip


def by_z_score(warmup, max_norm):
    import zclip

    return zclip.ZClip(warmup_steps=warmup, max_grad_norm=max_norm).step


def by_own_average(warmup, ratio=1.04, beta=0.99):
    references, steps = {}, []

    def clip(model):
        steps.append(None)
        if len(steps) <= warmup:
            shrink(gradients(model).values(), 1.0)
        for name, grad in gradients(model).items():
            if len(steps) <= warmup:
                references[name] = min(references.get(name, math.inf), grad.norm().item())
            else:
                grad.mul_(min(1, ratio * references[name] / grad.norm().item()))
                references[name] = beta * references[name] + (1 - beta) * grad.norm().item()

    return clip


GROUPS = {"blocks.0.*": 0.01, "blocks.*.weight": 0.1}
# name: (the policy, its oracle)
RULES = {
    "norm 1": lambda: (policies.Norm(2.0, 1), by_norm(2.0, 1)),
    "norm inf": lambda: (policies.Norm(0.02, math.inf), by_norm(0.02, math.inf)),
    "value": lambda: (policies.Value(0.01), by_value(0.01)),
    "groups": lambda: (GROUPS, by_groups(GROUPS)),
    "agc": lambda: (policies.AGC(0.05), by_unit(0.05)),
    "autoclip": lambda: (policies.AutoClip(10), by_percentile(10)),
    "adagc": lambda: (policies.AdaGC(warmup=1), by_own_average(1)),
}
