"""A compiled model stays compiled through a recovery, however many sizes that tries."""

import functools

import pytest
import torch
import torch.distributed as dist
from recovery_trials import Trial

from harness import layouts
from harness.faults import out_of_memory
from harness.ranks import run


class Backend:
    """Its graphs run out of memory above `most` rows, as they return."""

    def __init__(self, compile_graph=lambda graph, inputs: graph):
        self._compile = compile_graph
        self.most, self.graphs, self.rows = 99, 0, 0

    def __call__(self, graph, inputs):
        self.graphs += 1
        return functools.partial(self._run, self._compile(graph, inputs))

    def _run(self, graph, *inputs):
        outputs = graph(*inputs)
        rows = max(len(each) for each in outputs if isinstance(each, torch.Tensor) and each.ndim)
        if rows > self.most:
            raise out_of_memory()
        self.rows += rows
        return outputs


def compiled_trial(lay_out, backend, **options):
    def compiled(net):
        net.compile(backend=backend, **options)
        return lay_out(net)

    torch.compiler.reset()
    return Trial(compiled, check_cuts=True)


def through_many_sizes():
    backend = Backend()
    with torch._dynamo.config.patch(recompile_limit=2):
        trial = compiled_trial(layouts.alone, backend, dynamic=False, fullgraph=True)
        for backend.most in (99, 2, 1):
            backend.rows = 0
            assert trial.follow(rows=7, size=None).microbatch == min(backend.most, 7)
            assert backend.rows >= 7
        assert backend.graphs == 4
        trial.setup.model(trial.batch(5)["tokens"][:1, :2])  # The user's own second graph.
        trial.check_weights()


def test_the_sizes_of_a_recovery_do_not_use_up_the_recompile_limit():
    run(1, through_many_sizes)


def without_a_recovery():
    with torch._dynamo.config.patch(recompile_limit=2):
        compiled_trial(layouts.alone, Backend()).follow(size=None)
        assert torch._dynamo.config.recompile_limit == 2


def test_the_limit_is_the_users_while_memory_suffices():
    run(1, without_a_recovery)


def with_inductor():
    backend = Backend(torch._dynamo.lookup_backend("inductor"))
    trial = compiled_trial(layouts.ddp, backend)
    for retries, most in enumerate((4, 2)):
        backend.most, backend.rows = most if dist.get_rank() else 4, 0
        assert trial.follow(rows=4, size=None).retries == retries
        assert backend.rows >= 4
    assert backend.graphs == 2
    trial.check_weights()


@pytest.mark.slow
def test_two_ranks_recover_under_inductor():
    run(2, with_inductor, timeout=500)
