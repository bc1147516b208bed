"""What is spilled, where to, and what is remembered of it."""

import os
import stat
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from scarcity import Beside, Memory, mlp, rows_of, squares
from torch import nn
from torch.utils.checkpoint import checkpoint

from truestep import Mean, Step, Sum


def spilled_by(loss, model=None, batch=None):
    model, memory = model or nn.Linear(100, 100, bias=False), Memory(0)
    step = Step(model, torch.optim.SGD(model.parameters(), lr=0.1))
    return step(lambda x: memory.take(1) or Sum(loss(model, x)), rows_of(1, 100) if batch is None else batch).spilled


def test_weights_stay_and_a_storage_moves_once():
    def loss(model, x):
        hidden = (x @ model.weight.T).tanh()
        return (hidden @ model.weight[:50].T).sum() + (hidden * hidden[:, :1]).sum() + hidden.view(10, 10).sin().sum()

    assert spilled_by(loss) == 100 * 4


@pytest.mark.parametrize("moved_first", [False, True])
def test_a_saved_tensor_that_is_changed_in_place_is_an_error(moved_first):
    def loss(model, x):
        hidden = model(x).tanh()
        later = model(hidden).sin().sum() if moved_first else 0
        return hidden.mul_(2).sum() + later

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        spilled_by(loss)


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_checkpoints(reentrant):
    def loss(model, x):
        return Mean(checkpoint(model[1:], model[0](x).sin(), use_reentrant=reentrant).square().sum(), len(x))

    run = Beside(mlp(), loss, Memory(0))
    assert run.follow(rows_of(2)).spilled > 0


def test_jagged_activations_spill():
    def loss(model, x):
        rows = torch.nested.nested_tensor_from_jagged(model[0](x[0]), torch.tensor([0, 2, 5]))
        return Mean(model[2](rows.tanh()).sin().values().sum(), 5)

    assert Beside(mlp(), loss, Memory(0)).follow(rows_of(5)[None]).spilled >= 5 * (16 + 4) * 4


def test_compiled_code_spills_and_stays_compiled():
    graphs, runs = [], []

    def backend(graph, _):
        graphs.append(graph)
        return lambda *inputs: runs.append(1) or graph(*inputs)

    def train(memory, **options):
        model = mlp(nn.Dropout(0.2))
        compiled = torch.compile(model, backend=backend, dynamic=False)
        step = Step(compiled, torch.optim.SGD(model.parameters(), lr=0.1), **options)
        reports = [step(lambda x: memory.take(len(x)) or squares(compiled, x), rows_of(2)) for _ in range(3)]
        return reports, model.state_dict()

    torch.compiler.reset()
    reports, weights = train(Memory(0))
    assert all(report.spilled for report in reports)
    assert (len(graphs), len(runs) >= 6) == (1, True)
    torch.testing.assert_close(weights, train(Memory(1), microbatch=1)[1], rtol=0, atol=0)


def test_it_is_remembered_for_rows_as_long(caplog):
    model, failures = nn.Linear(6, 1), []
    step = Step(model, torch.optim.SGD(model.parameters(), lr=0.01))

    def take(*lengths):
        def loss_fn(batch):
            memory = Memory(10)
            try:
                memory.take(sum(map(len, batch["rows"])))
            finally:
                failures.append(memory.failures)
            return Mean(sum(model(row).tanh().sum() for row in batch["rows"]), len(batch["rows"]))

        report = step(loss_fn, {"rows": [rows_of(length) for length in lengths]})
        return report.retries, report.spilled // 4

    assert take(20) == (1, 20)
    assert take(20) == (0, 20)
    assert take(30) == (0, 30)
    assert take(8) == (0, 0)
    assert take(2, 2, 2, 2) == (0, 0)
    assert take(4, 20, 4)[1] == 20
    assert len([line for line in caplog.messages if "spill" in line]) == 1


def test_ever_shorter_rows_waste_few_attempts():
    model = nn.Linear(6, 1)

    def loss_fn(batch):
        Memory(10).take(sum(map(len, batch["rows"])))
        return Mean(sum(model(row).tanh().sum() for row in batch["rows"]), len(batch["rows"]))

    step = Step(model, torch.optim.SGD(model.parameters(), lr=0.01))
    assert step(loss_fn, {"rows": [rows_of(length) for length in range(26, 10, -1)]}).retries == 4 + 4


def test_a_batch_that_failed_unspilled_is_spilled_though_a_smaller_one_is_remembered():
    run = Beside(mlp(), lambda model, x: squares(model, x - 0.5 * x.mean(0)), Memory(0))
    assert run.follow(rows_of(1)).spilled > 0
    assert run.follow(rows_of(4)).microbatch == 4


def test_the_option():
    assert Beside(mlp(), squares, Memory(1), microbatch=2, spill=True).follow(rows_of(4)).spilled > 0
    Beside(mlp(), squares, Memory(1), microbatch=2).refuses(rows_of(4), "CUDA out of memory")
    Beside(mlp(), squares, Memory(1, 1), microbatch=2, spill=True).refuses(rows_of(4), "spilled. Lower microbatch=2")
    Beside(mlp(), squares, Memory(0), spill=False).refuses(rows_of(4), "even at one row per microbatch. Shorten")
    with pytest.raises(TypeError, match="True or False"):
        Step(mlp(), spill="yes")


def test_under_the_users_own_hooks_only_spilling_is_left_out():
    def loss_fn(x):
        if len(x) > limit:
            raise torch.OutOfMemoryError
        return squares(model, x)

    model, packed, limit = mlp(), [], 2
    step = Step(model, torch.optim.SGD(model.parameters(), lr=0.1))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append(1) or t.detach(), lambda t: t):
        assert step(loss_fn, rows_of(8)).microbatch == 2
        limit = 0
        with pytest.raises(torch.OutOfMemoryError, match="the hooks for that are in other use"):
            step(loss_fn, rows_of(8))
    assert packed


def test_hooks_in_a_microbatchs_context_are_not_displaced():
    def loss_fn(x):
        if failures:
            raise failures.pop()
        return squares(model, x)

    def rounding(_):
        return torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().bfloat16(), lambda t: t.float())

    model, failures = mlp(), [torch.OutOfMemoryError()]
    step = Step(model, torch.optim.SGD(model.parameters(), lr=0.1))
    with pytest.raises(torch.OutOfMemoryError, match="the hooks for that are in other use"):
        step(loss_fn, rows_of(1), context=rounding)


def test_code_that_allows_no_hooks_is_still_cut():
    def loss(model, x):
        return Mean(torch.func.grad(lambda x: model(x).sum())(x).square().sum(), len(x))

    assert Beside(mlp(), loss, Memory(1)).follow(rows_of(4)).microbatch == 1
    Beside(mlp(), loss, Memory(0)).refuses(rows_of(1), "cannot be spilled")


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="needs /proc")
def test_the_file_is_private_has_no_name_and_is_closed(tmp_path):
    def files():
        links = [link for link in Path("/proc/self/fd").iterdir() if link.exists()]
        return [link.stat() for link in links if os.readlink(link).startswith(str(tmp_path))]

    def loss(model, x):
        total = model(model(x).tanh()).tanh().sum()
        during[:] = [(stat.S_IMODE(file.st_mode), file.st_nlink) for file in files()]
        return total

    during = []
    with mock.patch.object(tempfile, "tempdir", str(tmp_path)):
        assert spilled_by(loss)
    assert during == [(0o600, 0)]
    assert not files()
    assert not list(tmp_path.iterdir())


def test_a_profile_and_the_log_say_what_happened(caplog):
    run = Beside(mlp(), squares, Memory(4), clip=1.0)
    with torch.profiler.profile() as profile:
        run.step(run.loss_fn, rows_of(8))
    names = {event.name.removeprefix("truestep::") for event in profile.events()}
    assert names >= {"microbatch#0", "microbatch#1", "wasted_attempt", "trial", "reduction", "clip", "optimizer"}
    (line,) = caplog.messages
    assert "at 8 rows while taking a step: microbatches now hold at most 4. It failed in the forward, with" in line
    assert "Tried to allocate 2.00 GiB" in line
