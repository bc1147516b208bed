"""A step beside the float64 oracle, with a failure of one's choosing in it."""

import torch
import torch.distributed as dist

from harness.faults import out_of_memory
from harness.model import Net, make_batch
from harness.oracle import Oracle, sgd
from truestep import Step

CLIP = 0.5
# Rows on each data rank, and the size that a step starts at: two microbatches, and three after a failure.
ROWS, SIZE = 3, 2
PHASES = ("before forward", "after forward", "backward")


class Trial:
    """In float64 by default, so that a lost or repeated row cannot hide in rounding."""

    def __init__(self, lay_out, net=lambda: Net(tied=True).double(), tolerance=1e-9, optimizer=sgd, **options):
        self.oracle, self.setup, self.tolerance = Oracle(net(), optimizer, clip=CLIP), lay_out(net()), tolerance
        self.optimizer = optimizer(self.setup.parameters())
        options = {"check_cuts": False, "spill": False} | options  # A strike counts passes, and a trial adds some.
        self.step = Step(self.setup.model, self.optimizer, layout=self.setup.layout(), clip=CLIP, **options)
        self.steps = 0

    def start_at(self, size):
        state = self.step.state_dict()
        state["microbatch"] |= {"size": size, "fits": 0, "fails": 0, "calm": 0}
        self.step.load_state_dict(state)

    def batch(self, rows=ROWS):
        self.steps += 1
        return make_batch(rows * self.setup.data_ranks, self.steps)

    def take(self, loss_fn=None, rows=ROWS):
        return self.step(loss_fn or self.setup.loss_fn, self.setup.share(self.batch(rows)))

    def follow(self, loss_fn=None, rows=ROWS, size=SIZE):
        """One step, whose report must be the oracle's."""
        if size is not None:
            self.start_at(size)
        batch = self.batch(rows)
        report = self.step(loss_fn or self.setup.loss_fn, self.setup.share(batch))
        self.oracle.follow(report, batch, self.tolerance)
        assert report.metrics["counted"] == report.count
        assert all(param.grad is None for param in self.setup.parameters())
        return report

    def check_weights(self):
        self.oracle.assert_same_change(self.setup.weights(), 2 * self.tolerance)

    def part(self, name):
        """The submodule of that name, or None on a pipeline stage without it."""
        return next(filter(None, (dict(net.named_modules()).get(name) for net in self.setup.modules)), None)


class Strike:
    """While entered, fails `module` on `ranks` at the passes through it that `at` lists, counted from 0."""

    def __init__(self, module, phase, ranks, at=(0,), error=out_of_memory):
        self.module, self.phase, self.at, self.error = module, phase, at, error
        self.chosen = (dist.get_rank() if dist.is_initialized() else 0) in ranks
        self.passes = self.fired = 0

    def __enter__(self):
        if self.chosen and self.phase == "before forward":  # Ahead of FSDP's own hook.
            self._handle = self.module.register_forward_pre_hook(self._pass, prepend=True)
        elif self.chosen:
            self._handle = self.module.register_forward_hook(self._after_forward, prepend=True)
        return self

    def __exit__(self, *_):
        if self.chosen:
            self._handle.remove()

    def _after_forward(self, module, inputs, output):
        if self.phase == "after forward":
            self._pass()
        elif output.requires_grad:
            output.register_hook(self._pass)

    @torch.compiler.disable
    def _pass(self, *_):
        self.passes += 1
        if self.passes - 1 in self.at:
            self.fired += 1
            raise self.error()
