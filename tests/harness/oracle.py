"""The one oracle: the same model on the whole batch, in one float64 process on the CPU, with plain torch."""

import copy

import pytest
import torch
from torch.distributed.tensor import DTensor

from harness.device import on_cpu
from harness.model import summed_loss


def sgd(params):
    # Momentum and decay show a step that was repeated, and a gradient of zeros in place of None.
    # foreach, the default on a GPU, refuses DTensors beside plain tensors.
    return torch.optim.SGD(params, lr=0.5, momentum=0.5, weight_decay=0.01, foreach=False)


class Oracle:
    """`loss(model, batch)` returns the summed loss and its count."""

    def __init__(self, model, optimizer=sgd, clip=None, loss=None):
        self.model = copy.deepcopy(model).cpu().double()
        self.start = {
            name: param.detach().clone() for name, param in self.model.named_parameters(remove_duplicate=False)
        }
        self.optimizer = optimizer([param for param in self.model.parameters() if param.requires_grad])
        self.clip, self._loss = clip, loss or _language_loss

    def loss(self, model, batch):
        return self._loss(model, on_cpu(batch))

    def step(self, batch):
        """Returns the loss, the norm and the count."""
        self.optimizer.zero_grad()
        total, count = self.loss(self.model, batch)
        (total / count).backward()
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.clip or float("inf"))
        self.optimizer.step()
        return (total / count).item(), norm.item(), int(count)

    def follow(self, report, batch, tolerance=1e-5):
        """Take the same step, and compare the report with it."""
        loss, norm, count = self.step(batch)
        assert report.applied, report.skip_reason
        assert (report.loss, report.grad_norm) == pytest.approx((loss, norm), rel=tolerance)
        assert report.count == count

    def assert_same_change(self, weights, tolerance=2e-5):
        """`weights` are whole tensors by name. Each has moved from the start as the oracle's has."""
        assert weights
        expected = dict(self.model.named_parameters(remove_duplicate=False))
        for name, weight in weights.items():
            change, wanted = (
                weight.detach().cpu().double() - self.start[name],
                expected[name].detach() - self.start[name],
            )
            # The second term is the rounding of the weight itself, which is not the step's doing.
            allowed = tolerance * wanted.norm() + 2 * torch.finfo(weight.dtype).eps * self.start[name].norm()
            assert (change - wanted).norm() <= allowed, f"{name} moved {change.norm():.6g}, not {wanted.norm():.6g}"


def _language_loss(model, batch):
    return summed_loss(model(batch["tokens"]), batch["labels"]), (batch["labels"] != -100).sum()


def whole(tensor):
    if isinstance(tensor, DTensor):
        # NCCL cannot gather what FSDP has offloaded.
        tensor = tensor.to(tensor.device_mesh.device_type).full_tensor()
    return tensor.detach().clone()


def whole_weights(*modules):
    """A collective where weights are DTensors."""
    return {name: whole(param) for module in modules for name, param in module.named_parameters(remove_duplicate=False)}
