"""Making one rank fail at a chosen point."""

import torch


def out_of_memory():
    return torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


class Fault:
    """Hooks a module so that its forward or backward raises, or gives NaN, while `armed(rows)` says so."""

    def __init__(self, module, phase, armed, error=out_of_memory):
        self.phase, self.armed, self.error = phase, armed, error
        self.fired = 0
        self._handle = module.register_forward_hook(self._after_forward)

    def remove(self):
        self._handle.remove()

    def _after_forward(self, module, inputs, output):
        if self.phase == "forward":
            return self._strike(output)
        if output.requires_grad:
            output.register_hook(self._strike)
        return None

    def _strike(self, tensor):
        if not self.armed(len(tensor)):
            return None
        self.fired += 1
        if self.error is None:
            return tensor * float("nan")
        raise self.error()
