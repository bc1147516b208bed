"""Beyond the engine's own, a step makes one device collective, at most three on the CPU, and one read by the host."""

from collections import Counter

import pytest
import torch
from host_reads import host_reads, on_device

from harness import layouts, spies
from harness.model import Net, make_batch, summed_loss
from harness.oracle import sgd
from harness.ranks import run
from truestep import Max, Mean, Min, Pipeline, Step, Sum, clip_grad_norm_, grad_norm, grad_stats, policies

ONE = {"allreduce_": 1}
# The first step checks the copies, and so do those whose number is a power of two.
WARM_UP = 2


def loss_of(setup, **reducers):
    def loss_fn(*arguments):
        logits = arguments[0] if len(arguments) == 2 else setup.model(arguments[0]["tokens"])
        labels = arguments[-1]["labels"]
        total, count = on_device((summed_loss(logits, labels), (labels != -100).sum()))
        metrics = {"tokens": Sum(count), "again": Mean(total, count)}
        return Mean(total, count), metrics | {name: reducer(total) for name, reducer in reducers.items()}

    return loss_fn


def counted(call):
    with spies.collectives() as counts:
        call()
    return counts


def traffic(name, tied=False, reducers=None, **options):
    """Of one step: the device collectives that the engine alone does not make, the CPU's, and the host's reads."""
    setup = layouts.build(name, Net(tied=tied))
    batch, loss_fn = setup.share(make_batch(8)), loss_of(setup, **reducers or {})
    engines = Counter()
    if not isinstance(setup.model, Pipeline):
        for _ in range(2 if name == "ddp" else 0):  # DDP broadcasts its buckets' order in the second forward.
            loss_fn(batch)[0].total.backward()
        engines = counted(lambda: loss_fn(batch)[0].total.backward())
    with Step(setup.model, sgd(setup.parameters()), layout=setup.layout(), **{"clip": 0.1} | options) as step:
        for _ in range(WARM_UP):
            step(loss_fn, batch)
        with spies.collectives() as counts, host_reads() as reads:
            assert step(loss_fn, batch).applied
    control = counts.pop("control", 0)
    own = {op: count for op, count in (counts - engines).items() if op not in ("send", "recv_")}
    return own, control, reads


def check_layouts(expected):
    for name, device in expected.items():
        own, control, reads = traffic(name)
        assert (own, reads) == (device, ["cpu"]), name
        assert control <= 3, name


def test_one_process():
    assert traffic("one process") == ({}, 0, ["cpu"])


def test_layouts_on_two_ranks():
    # Where no wrapper sums the gradients, the step's one bucket stands for the engine's own collective.
    expected = dict.fromkeys(["ddp", "fsdp", "fsdp1 flat", "tp", "1f1b", "zbv"], ONE) | {"unwrapped": {"allreduce_": 2}}
    run(2, check_layouts, expected)


@pytest.mark.slow
def test_layouts_on_four_ranks():
    run(4, check_layouts, dict.fromkeys(["hsdp", "fsdp × tp"], ONE))


def check_options():
    for name, options, all_reduces in [
        ("ddp", {"microbatch": 1, "stats_every": 1, "loss_scale": "dynamic", "skip": policies.Spikes()}, 1),
        ("ddp", {"clip": {"blocks.*": 0.1, "embed.*": 0.2}}, 1),
        ("ddp", {"clip": policies.Norm(0.01, float("inf"))}, 1),
        ("ddp", {"reducers": {"highest": Max, "lowest": Min}}, 2),
        ("1f1b", {"tied": True}, 2),
    ]:
        own, control, reads = traffic(name, **options)
        assert (own, reads) == ({"allreduce_": all_reduces}, ["cpu"]), options
        assert control <= 3, options


def test_only_extremes_and_ties_add_a_collective():
    run(2, check_options)


def check_functions():
    for name in ("ddp", "fsdp", "tp"):
        setup = layouts.build(name)
        loss_of(setup)(setup.share(make_batch(8)))[0].total.backward()
        model, layout = setup.model, setup.layout()
        for function, arguments, control in [(clip_grad_norm_, [1e-3], 0), (grad_norm, [1], 0), (grad_stats, [], 1)]:
            for given in (None, layout):
                function(model, *arguments, layout=given)
                counts = counted(lambda: function(model, *arguments, layout=given))  # noqa: B023
                assert counts == Counter(ONE, control=control), (name, function, given)


def test_the_functions_make_one_collective():
    run(2, check_functions)


@pytest.mark.parametrize("norm_type", [1, 2, 3, float("inf")])
def test_the_clip_reads_nothing_off_the_device(norm_type):
    # A meta tensor raises if it is read.
    model = Net().to("meta")
    for param in model.parameters():
        param.grad = torch.empty_like(param)
    assert clip_grad_norm_(model, 1.0, norm_type).is_meta


def test_the_counter_sees_reads():
    with host_reads() as reads:
        value = on_device(torch.ones(2)).sum() * 2
        assert not value.is_cpu
        assert value.cpu().item() == float(value) == torch.tensor(4).item()
    assert reads == ["cpu", "__float__"]
