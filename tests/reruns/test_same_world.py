"""A retry, a padding pass, an evaluation or a skipped step leaves no trace in the batch or the model."""

import copy
import dataclasses
import enum
import types
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecision

from harness import layouts
from harness.faults import out_of_memory
from harness.oracle import sgd
from harness.ranks import run
from truestep import Cat, Layout, Mean, Step, StepError
from truestep._batch import packing


class Net(nn.Module):
    """`change(net, x)` runs in the forward, and may return another x."""

    def __init__(self, change=lambda net, x: None):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.teacher = nn.Linear(3, 1), nn.Linear(3, 1).requires_grad_(False)
        self.change, self.rows, self.calls, self.side = change, torch.zeros(()), 0, []
        self.nested, self.array = {"sums": [torch.zeros(3)]}, np.zeros(1)
        self.record = types.SimpleNamespace(seen=torch.zeros(()))
        self.register_buffer("table", torch.zeros(2**20, dtype=torch.int8))

    def forward(self, x):
        changed = self.change(self, x)
        return self.layer(x if changed is None else changed) + self.teacher(x)

    def state(self):
        tensors = [*self.state_dict().values(), self.rows, *self.nested["sums"], self.record.seen]
        return [tensor.double().sum().item() for tensor in tensors], self.calls, len(self.side), self.array[0]


def failing(loss_fn, at):
    """Runs out of memory at the end of those calls."""
    calls = []

    def fail(microbatch):
        result = loss_fn(microbatch)
        calls.append(None)
        if len(calls) in at:
            raise out_of_memory()
        return result

    return fail


def plain_loss(net):
    def loss_fn(x):
        total = net(x).square().sum() + sum(net.side)
        net.side.clear()
        return Mean(total, len(x))

    return loss_fn


def move_teacher(net, x):
    with torch.no_grad():
        net.teacher.weight.lerp_(net.layer.weight, 0.5)


def rebind_teacher(net, x):
    net.teacher.weight.data = net.teacher.weight.data * 0.5


def count(net, x):
    net.rows += len(x)
    net.calls += 1
    net.array += 1
    net.record.seen = net.record.seen + 1
    return x * net.calls


def add_a_hook(net, x):
    if not hasattr(net, "hooked"):
        net.hooked = net.layer.register_forward_hook(lambda layer, inputs, output: 2 * output)


def hook_a_weight(net, x):
    if not hasattr(net, "hooked"):
        net.hooked = net.layer.weight.register_hook(lambda grad: -grad)


def build_a_layer(net, x):
    if not hasattr(net, "norm"):
        net.norm, net.gain = nn.LayerNorm(3, elementwise_affine=False), 2.0
    return net.norm(x) * net.gain


CHANGES = {
    "hook on a weight": hook_a_weight,
    "lazy layer": build_a_layer,
    "teacher": move_teacher,
    "through data": lambda net, x: net.teacher.weight.data.mul_(0.5) is None or None,
    "foreach": lambda net, x: torch._foreach_mul_([net.teacher.bias.data], 0.5) and None,
    "data replaced": rebind_teacher,
    "trained weight": lambda net, x: net.layer.weight.data.mul_(0.9) is None or None,
    "counters": count,
    "nested": lambda net, x: x + net.nested["sums"][0].add_(x.sum(0)),
    "side losses": lambda net, x: net.side.append(net.layer.weight.square().sum()),
    "large buffer": lambda net, x: x + net.table.add_(1)[0],
    "hook": add_a_hook,
}


@pytest.mark.parametrize("at", [1, 3])
@pytest.mark.parametrize("change", CHANGES)
def test_a_retry_starts_from_the_same_model(change, at):
    """The failure comes in the first step, or in the third. The twin takes the same microbatches with no failure."""
    net, twin, batch = Net(CHANGES[change]), Net(CHANGES[change]), torch.randn(8, 3)
    step, twins = Step(net, sgd(net.layer.parameters())), sgd(twin.layer.parameters())
    forward = lambda x: net(x).square().sum()  # noqa: E731

    def loss_fn(x):
        total = fail(x) + sum(net.side)
        net.side.clear()
        return Mean(total, len(x))

    for number in range(1, at + 1):
        fail = failing(forward, [1] * (number == at))
        report = step(loss_fn, batch)
        expected = Step(twin, twins, microbatch=report.microbatch)(plain_loss(twin), batch)
        assert (report.retries, report.loss) == (number == at, expected.loss)
    assert net.state() == twin.state()


def test_a_hook_that_ran_once_runs_again_when_its_work_is_undone():
    net = nn.Linear(3, 1)

    def initialise(layer, inputs):
        layer.weight.data.fill_(1)
        handle.remove()

    handle = net.register_forward_pre_hook(initialise)
    Step(net, torch.optim.SGD(net.parameters(), lr=0))(
        failing(lambda x: Mean(net(x).sum(), len(x)), [1]), torch.ones(4, 3)
    )
    assert net.weight.tolist() == [[1, 1, 1]]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_module_has_its_buffers_put_back():
    net = torch.jit.script(normalised())
    step = Step(net, sgd(net.parameters()), check_cuts=False)
    assert step(failing(lambda x: Mean(net(x).square().sum(), len(x)), [1]), torch.randn(8, 3)).retries == 1
    step.scale(net(torch.full((8, 3), float("nan"))).sum()).backward()
    assert not step.apply(8).applied
    assert net.state_dict()["1.num_batches_tracked"] == 3


def test_a_retry_thaws_what_the_failed_attempt_froze_and_keeps_a_hook_that_is_registered_once():
    net, hooks = nn.Linear(3, 1), []
    forward, before = failing(net, [1]), copy.deepcopy(net)

    def loss_fn(x):
        hooks[:] = hooks or [net.weight.register_hook(lambda grad: 0 * grad)]
        was = net.bias.requires_grad
        net.bias.requires_grad_(False)
        forward(x)
        net.bias.requires_grad_(was)
        return Mean(net(x).sum(), len(x))

    Step(net, torch.optim.SGD(net.parameters(), lr=1))(loss_fn, torch.ones(4, 3))
    torch.testing.assert_close((net.weight, net.bias), (before.weight, before.bias - 1))


def test_a_probe_undoes_state_that_the_first_forward_made():
    def change(net, x):
        net.seen = getattr(net, "seen", torch.zeros(()))
        net.seen.data.add_(len(x))

    net = Net(change)
    net.layer.weight.register_hook(lambda grad: grad)
    Step(net, sgd(net.layer.parameters()))(plain_loss(net), torch.ones(4, 3))
    assert net.seen == 4


def test_a_step_that_raises_leaves_the_model_as_it_was():
    net = Net(move_teacher)
    before = net.state()
    with pytest.raises(ValueError, match="cannot be negative"):
        Step(net, sgd(net.layer.parameters()))(lambda x: Mean(net(x).sum(), -1), torch.randn(4, 3))
    assert net.state() == before


def test_a_write_that_is_seen_too_late_refuses_that_retry_alone():
    writing = []
    net = Net(lambda net, x: move_teacher(net, x) if writing else None)
    step, loss_fn = Step(net, sgd(net.layer.parameters())), failing(plain_loss(net), [2, 3])
    step(loss_fn, torch.randn(4, 3))
    writing.append(True)
    with pytest.raises(RuntimeError, match=r"changed 'teacher\.weight' in place"):
        step(loss_fn, torch.randn(4, 3))
    assert step(loss_fn, torch.randn(4, 3)).retries == 1


def test_weights_that_no_forward_writes_are_never_copied():
    net, sizes = nn.Sequential(nn.Linear(300, 300).requires_grad_(False), nn.Linear(300, 1)), []
    step = Step(net, torch.optim.SGD(net[1].parameters()))
    with torch.profiler.profile(profile_memory=True) as profile:
        step(failing(lambda x: Mean(net(x).sum(), len(x)), [1]), torch.randn(4, 300))
    sizes = [
        event.self_cpu_memory_usage
        for event in profile.events()
        if event.name in ("aten::empty_strided", "aten::clone")
    ]
    assert 0 < max(sizes) < net[0].weight.nbytes


class Target:
    def __init__(self):
        self.boxes = torch.ones(3)


def scale_array(batch):
    batch["x"] /= 255
    return torch.from_numpy(batch["x"])


def double_boxes(batch):
    for target in batch["targets"]:
        target["boxes"] = target["boxes"] * 2
    return torch.stack([target["boxes"] for target in batch["targets"]])


def double_objects(batch):
    for target in batch["targets"]:
        target.boxes = target.boxes * 2
    return torch.stack([target.boxes for target in batch["targets"]])


@dataclasses.dataclass(slots=True)
class Slotted:
    x: torch.Tensor


def through_numpy(batch):
    values = batch["x"].numpy()
    values /= 4
    return batch["x"]


def aliased():
    x = torch.ones(8, 3)
    return {"x": x, "labels": x[:, :2]}


BATCHES = {
    "slots": (lambda: Slotted(torch.ones(8, 3)), lambda batch: batch.x.mul_(0.5)),
    "through NumPy": (lambda: {"x": torch.ones(8, 3)}, through_numpy),
    "requires_grad": (lambda: {"x": torch.ones(8, 3)}, lambda b: setattr(b["x"], "requires_grad", True) or b["x"]),
    "array": (lambda: {"x": np.full((8, 3), 255, np.float32)}, scale_array),
    "dicts": (lambda: {"targets": [{"boxes": torch.ones(3)} for _ in range(8)]}, double_boxes),
    "objects": (lambda: {"targets": [Target() for _ in range(8)]}, double_objects),
    "lists": (
        lambda: {"ids": [[1.0, 2.0] for _ in range(8)]},
        lambda b: torch.tensor([r.append(3.0) or r for r in b["ids"]]),
    ),
    "rows in place": (
        lambda: {"x": [torch.ones(3) for _ in range(8)]},
        lambda b: torch.stack([x.div_(2) for x in b["x"]]),
    ),
    "in place": (lambda: {"x": torch.ones(8, 3)}, lambda batch: batch["x"].sub_(3)),
    "through data": (lambda: {"x": torch.ones(8, 3)}, lambda batch: batch["x"].data.sub_(3)),
    "shape": (lambda: {"x": torch.ones(8, 3)}, lambda batch: batch["x"].unsqueeze_(1)[:, 0]),
    "aliased": (aliased, lambda batch: (batch["labels"].mul_(2), batch["x"])[1]),
}


@pytest.mark.parametrize("at", [1, 3])
@pytest.mark.parametrize("form", BATCHES)
def test_a_retry_starts_from_the_same_batch(form, at):
    (make, read), net = BATCHES[form], nn.Linear(3, 1)
    step = Step(net, torch.optim.SGD(net.parameters(), lr=0))
    loss_fn = failing(lambda batch: Mean(net(x := read(batch)).square().sum(), len(x)), [at])
    reports = [step(loss_fn, make()) for _ in range(at)]
    assert reports[-1].retries == 1
    assert reports[-1].loss == pytest.approx(net(read(make())).square().mean().item())


def normalised():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))


def test_evaluating_leaves_the_buffers():
    net = normalised()
    before = copy.deepcopy(net.state_dict())
    Step(net).evaluate(lambda x: {"output": Cat(net(x))}, torch.randn(8, 3))
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("good_steps", [0, 1])
def test_a_skipped_step_of_ones_own_loop_leaves_the_buffers(good_steps):
    net = normalised()
    net.register_buffer("loaded", torch.zeros(1))
    step = Step(net, sgd(net.parameters()))
    for factor in [1.0] * good_steps + [float("nan")]:
        net.loaded += 1
        before = copy.deepcopy(net.state_dict())
        step.scale(net(torch.randn(8, 3) * factor).square().sum()).backward()
        report = step.apply(8)
    assert not report.applied
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)


def test_results_for_each_row_come_once_and_in_order():
    net, x = nn.Linear(3, 1), torch.randn(8, 3)
    loss_fn = failing(lambda x: (Mean(net(x).sum(), len(x)), {"state": Cat(net(x), local=True), "all": Cat(x)}), [1])
    expected = net(x).detach()
    report = Step(net, sgd(net.parameters()))(loss_fn, x)
    torch.testing.assert_close(report.metrics, {"state": expected, "all": x})
    assert report.retries == 1
    assert not report.metrics["state"].requires_grad
    assert "state" not in report.as_dict()


def local_results():
    setup, x = layouts.fsdp(layouts.Net()), torch.arange(5 * 4).view(5, 4) % 12
    share = x.split([4, 1])[dist.get_rank()]

    def loss_fn(x):
        return Mean(setup.model(x).sum(), len(x)), {"own": Cat(x, local=True), "all": Cat(x)}

    metrics = Step(setup.model, sgd(setup.parameters()), microbatch=2)(loss_fn, share).metrics
    torch.testing.assert_close(metrics, {"own": share, "all": x})


def pieces_at_a_fixed_size():
    net, sizes = normalised(), []
    step = Step(net, sgd(net.parameters()), microbatch=4, layout=Layout(net, data=dist.group.WORLD))
    step(
        lambda x: sizes.append(len(x)) or Mean(net(x).square().sum(), len(x)), torch.randn([16, 4][dist.get_rank()], 3)
    )
    assert sizes == [[4] * 4, [4]][dist.get_rank()]


def count_over_ranks(net, x):
    dist.all_reduce(rows := torch.tensor(float(len(x))))
    net.rows += rows


def padding_that_would_be_counted():
    net = Net(count_over_ranks)
    before = net.state()
    step = Step(net, sgd(net.layer.parameters()), microbatch=2, layout=Layout(net, data=dist.group.WORLD))
    with pytest.raises([StepError, ValueError][dist.get_rank()], match="padding would be counted"):
        step(plain_loss(net), torch.randn([4, 1][dist.get_rank()], 3))
    assert net.state() == before
    step(plain_loss(net), torch.randn(4, 3))
    assert net.rows == 8


def padding_leaves_no_trace():
    def change(net, x):
        dist.all_to_all_single(torch.zeros(2), torch.zeros(2))
        move_teacher(net, x)
        return count(net, x)

    net, twin, rows = Net(change), Net(lambda net, x: move_teacher(net, x) or count(net, x)), [3, 1][dist.get_rank()]
    layout, x = Layout(net, data=dist.group.WORLD, sharded={}), torch.ones(rows, 3)
    Step(net, torch.optim.SGD(net.layer.parameters(), lr=0), microbatch=1, layout=layout)(
        lambda x: plain_loss(net)(x.mul_(2)), x
    )
    for row in x.split(1):
        twin(row)
    assert net.state() == twin.state()
    assert (x == 2).all()


def buffers_that_fsdp1_casts_in_its_first_forward():
    def buffers_after(failures):
        net = nn.Linear(3, 1)
        net.register_buffer("seen", torch.zeros(()))
        net.register_forward_hook(lambda net, inputs, output: net.seen.add_(len(output)) * 0 + output)
        setup = layouts.fsdp1(net, mixed_precision=MixedPrecision(buffer_dtype=torch.bfloat16))
        loss_fn = failing(lambda x: Mean(setup.model(x).sum(), len(x)), failures)
        assert Step(setup.model, sgd(setup.parameters()))(loss_fn, torch.ones(4, 3)).retries == len(failures)
        return net.seen.item(), net.seen.dtype

    assert buffers_after([1]) == buffers_after([]) == (4, torch.bfloat16)


def a_loan_that_cannot_be_sent():
    net = nn.Linear(3, 1)
    step = Step(net, sgd(net.parameters()), layout=Layout(net, data=dist.group.WORLD))
    batch = {"x": torch.ones(1, 3), "targets": [Target()]} if dist.get_rank() else None
    with pytest.raises([StepError, TypeError][dist.get_rank()], match=r"batch\['targets'\]\[0\] is a Target"):
        step(lambda batch: Mean(net(batch["x"]).sum(), 1), batch)


@pytest.mark.parametrize(
    "case",
    [
        local_results,
        pieces_at_a_fixed_size,
        padding_that_would_be_counted,
        padding_leaves_no_trace,
        buffers_that_fsdp1_casts_in_its_first_forward,
        a_loan_that_cannot_be_sent,
    ],
)
def test_on_two_ranks(case):
    run(2, case, reuse=True)


Pair = namedtuple("Pair", "first second")
Kind = enum.Enum("Kind", "TEXT IMAGE")


@dataclasses.dataclass(frozen=True)
class Record:
    name: str
    kind: Kind


def test_what_is_sent_arrives_as_it_was():
    tensors = [torch.randn(4, 3).bfloat16()[1:, ::2], torch.ones(0, 2), torch.tensor(True), torch.eye(2).to_sparse()]
    arrays = [np.arange(6).reshape(2, 3).T, np.array(["a", "bc"]), np.float32(2), np.array([None, "x"], dtype=object)]
    plain = OrderedDict(
        {1: Pair(b"\xff", [None, "é", 2.5, float("inf")]), "b": (Record("x", Kind.IMAGE), torch.half, torch.Size([2]))}
    )
    got = packing.unpack(packing.pack((tensors, arrays, plain), "batch"), torch.device("cpu"))
    torch.testing.assert_close(got[0], tensors, rtol=0, atol=0)
    assert repr(got[1:]) == repr((arrays, plain))
