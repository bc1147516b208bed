"""An optimizer that holds others steps as the list of those does."""

import copy
import io
from unittest import mock

import pytest
import torch

from harness.model import Net, loss_of, make_batch
from truestep import Step
from truestep._recovery import memory


class Bare:
    def __init__(self, optimizers):
        self.optimizers = optimizers

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()


class LikeTitan(Bare, torch.optim.Optimizer):
    """Its own groups have all the parameters, and no settings."""

    def __init__(self, optimizers):
        Bare.__init__(self, optimizers)
        torch.optim.Optimizer.__init__(self, [p for each in optimizers for p in each.param_groups[0]["params"]], {})


class ByName(torch.optim.Optimizer):
    def __init__(self, optimizers):
        self.first, self.others = optimizers[0], {"rest": LikeTitan(optimizers[1:])}

    def step(self):
        self.first.step()
        self.others["rest"].step()


class Job:
    def __init__(self, container, dtype=torch.bfloat16):
        self.model = Net().to(dtype)
        first, *middle, last = self.model.parameters()
        self.inner = [
            torch.optim.SGD([first], lr=0.01, momentum=0.9),
            torch.optim.AdamW(middle, lr=1e-4, eps=1e-2, fused=True),
            torch.optim.AdamW([last], lr=1e-4, eps=1e-2),
        ]
        self.optimizer = container(self.inner)
        self.step = Step(self.model, self.optimizer, clip=0.5, grad_dtype=torch.float32)

    def take(self, *seeds):
        for seed in seeds:
            assert self.step(lambda rows: loss_of(self.model(rows["tokens"]), rows), make_batch(4, seed)).applied
        return self

    def state(self):
        return self.model.state_dict(), [each.state_dict() for each in self.inner], self.step.state_dict()

    def tensors(self):
        weights, optimizers, step = self.state()
        return weights, [each["state"] for each in optimizers], step["masters"]


@pytest.mark.parametrize("container", [Bare, LikeTitan, ByName])
def test_master_weights_reach_the_inner_optimizers_and_resume(container):
    file = io.BytesIO()
    torch.save(Job(container).take(0, 1).state(), file)
    file.seek(0)
    resumed, (weights, optimizers, step) = Job(container), torch.load(file, weights_only=True)
    resumed.model.load_state_dict(weights)
    for optimizer, saved in zip(resumed.inner, optimizers, strict=True):
        optimizer.load_state_dict(saved)
    resumed.step.load_state_dict(step)
    found = resumed.take(2).tensors()
    assert len(found[2]) == len(weights)
    torch.testing.assert_close(found, Job(list).take(0, 1, 2).tensors(), rtol=1e-5, atol=1e-9)


def test_room_is_held_for_the_inner_optimizers_state():
    job, held, reserve = Job(LikeTitan), [], memory.reserve_optimizer_state

    def noting(*args):
        held.append(sum(map(len, blocks := reserve(*args))))
        return blocks

    with mock.patch.object(memory, "reserve_optimizer_state", noting):
        job.take(0, 1)
    states = [state for each in job.inner for state in each.state.values()]
    assert held == [sum(value.nbytes for state in states for value in state.values() if value.ndim), 0]


def test_a_containers_hooks_run_once_and_see_final_gradients_and_new_weights():
    job, seen = Job(LikeTitan, torch.float32), []
    params = list(job.model.parameters())
    job.optimizer.register_step_pre_hook(
        lambda *_: seen.append(torch.nn.utils.get_total_norm([p.grad for p in params]))
    )
    job.optimizer.register_step_post_hook(lambda *_: seen.append(copy.deepcopy(job.model.state_dict())))
    job.take(0)
    torch.testing.assert_close(seen, [torch.tensor(0.5), job.model.state_dict()])


def test_an_optimizer_that_hands_some_parameters_to_another_trains_them_all():
    class Both(torch.optim.SGD):
        def __init__(self, params):
            super().__init__(params[:1], lr=0.5)
            self.other = torch.optim.SGD(params[1:], lr=0.5)

        def step(self):
            super().step()
            self.other.step()

    models = Net(), Net()
    for model, make in zip(models, (Both, lambda params: torch.optim.SGD(params, lr=0.5)), strict=True):
        step = Step(model, make(list(model.parameters())), clip=0.5)
        step(lambda rows, model=model: loss_of(model(rows["tokens"]), rows), make_batch(4))
    torch.testing.assert_close(*(model.state_dict() for model in models))


def test_what_cannot_be_followed_is_refused():
    job = Job(Bare)
    with pytest.raises(TypeError, match="not StepLR"):
        Step(job.model, torch.optim.lr_scheduler.StepLR(job.inner[0], 1))
    twice = LikeTitan([torch.optim.SGD(job.model.parameters(), lr=0.1)])
    twice.optimizers.append(torch.optim.Adam(job.model.parameters()))
    with pytest.raises(TypeError, match="cannot be given master weights"):
        Step(job.model, twice, grad_dtype=torch.float32)
    job.inner.pop()
    with pytest.raises(ValueError, match="holds other optimizers than it did"):
        job.take(0)
