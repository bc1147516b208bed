"""What NCCL and CUDA do otherwise than gloo. On the CPU a case runs as a control, or with parts mocked."""

import contextlib
import functools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from recovery_trials import Strike, Trial
from torch import nn
from torch.distributed import distributed_c10d

from harness import layouts
from harness.device import BACKEND, DEVICE, ON_GPU
from harness.faults import out_of_memory
from harness.model import Net
from harness.ranks import run
from truestep import Layout, Mean, Pipeline, Step, Sum
from truestep._comm import c10d
from truestep._comm.control import control_of
from truestep._layout import warm_up
from truestep._layout.warm_up import Use
from truestep._precision import fused_scale
from truestep._recovery import intercept, launcher, stand_ins
from truestep._recovery.intercept import Call, CallLog
from truestep._recovery.memory import is_out_of_memory, peak_memory

needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU, and `make test-gpu`")
needs_nccl = pytest.mark.skipif(BACKEND != "nccl", reason="needs NCCL")
ROWS = 4


class Job:
    """A weight that falls by one for each row, and a rank 0 that runs out of memory once the others wait for it."""

    def __init__(self, data=None):
        self.model = nn.ParameterDict({"weight": torch.zeros(8, device=DEVICE)})
        self.weight, self.data = self.model["weight"], data or dist.group.WORLD

    def take(self, loss, *, failing=True, after=None):
        """`after` is a key that rank 1 sets, for a failure that must not come before its calls."""

        def loss_fn(rows):
            if failing and dist.get_rank() == 0 and len(rows) == ROWS:
                if after:
                    c10d.world_store().wait([after])
                time.sleep(0.5 if ON_GPU else 0.05)
                raise out_of_memory()
            return Sum(loss((rows * self.weight).sum()))

        before = self.weight.detach().clone()
        optimizer, layout = torch.optim.SGD([self.weight], lr=1), Layout(self.model, data=self.data)
        with Step(self.model, optimizer, layout=layout, check_cuts=False, spill=False) as step:
            assert step(loss_fn, torch.ones(ROWS, 8, device=DEVICE)).retries == failing
        assert (before - self.weight).tolist() == [ROWS * dist.get_world_size()] * 8


def a_full_launch_queue():
    layer = torch.compile(lambda tensor: tensor.sin() + 1, backend="inductor" if ON_GPU else "eager")

    def loss(total):
        dist.all_reduce(tensor := torch.ones(1024, device=DEVICE))
        for _ in range(5000 if ON_GPU else 1):
            tensor = layer(tensor)
        return total

    job = Job()
    job.take(loss, failing=False)
    job.take(loss)


def the_launcher_that_holds_the_gil_is_off_on_every_thread_and_for_what_was_compiled_before():
    from torch._inductor import codecache, config

    compiled_with = []

    @torch.compile(backend=lambda graph, _: compiled_with.append(config.use_static_triton_launcher) or graph)
    def layer(tensor):
        return tensor.sin()

    with (
        config.patch(use_static_cuda_launcher=True),
        mock.patch.object(config._config["use_static_cuda_launcher"], "default", True),
        mock.patch.object(codecache.PyCodeCache, "modules", ["a kernel"]),
        mock.patch.object(launcher, "torch", mock.Mock(_dynamo=torch._dynamo)),  # It has an accelerator.
    ):
        for _ in range(2):
            layer(torch.ones(1))
            Job().take(lambda total: total, failing=False)
        with ThreadPoolExecutor() as elsewhere:
            assert not elsewhere.submit(lambda: config.use_static_triton_launcher).result()
        codecache.PyCodeCache.modules.append("a kernel of Triton's launcher")
        Job().take(lambda total: total, failing=False)
        layer(torch.ones(1))
    assert compiled_with == [True, False]


def a_batch_begun_in_the_backward():
    def exchange(grad):
        time.sleep(1.0 if ON_GPU else 0.1)  # By now this rank is frozen, so that the batch's first call is refused.
        peer, sent = 1 - dist.get_rank(), grad.clone()
        ops = [dist.P2POp(dist.isend, sent, peer), dist.P2POp(dist.irecv, received := torch.zeros_like(grad), peer)]
        for work in dist.batch_isend_irecv(ops):
            work.wait()
        return received

    def loss(total):
        total.register_hook(exchange)
        return total

    Job().take(loss)


def what_queued_kernels_read():
    """On a GPU these run after the stand-ins, whatever the host does. Here the host runs them in the same way."""
    seen = []

    def loss(total):
        rows, lowest, highest = (torch.full((4, 8), value, device=DEVICE) for value in (1.0, 3.0, -3.0))
        works = [
            dist.broadcast(rows, 0, async_op=True),
            dist.all_reduce(lowest, dist.ReduceOp.MIN, async_op=True),
            dist.all_reduce(highest, dist.ReduceOp.MAX, async_op=True),
        ]
        c10d.world_store().set("queued", "")
        for work in works:
            work.wait()
        likeness = (rows / rows.norm(dim=1, keepdim=True)).sigmoid()
        seen.append((nn.functional.binary_cross_entropy(likeness, likeness), rows, lowest, highest))
        return total

    random_state = torch.get_rng_state()
    Job().take(loss, after="queued")
    assert torch.equal(torch.get_rng_state(), random_state)
    assert len(seen) == 2 + dist.get_rank()
    for entropy, _, lowest, highest in seen:
        assert entropy.isfinite()
        assert (lowest.unique().item(), highest.unique().item()) == (3, -3)
    assert dist.get_rank() == 0 or seen[0][1].std(dim=1).all()


def a_barrier_on_the_ranks_own_device():
    def loss(total):
        work = dist.barrier(device_ids=[c10d.accelerator().index if ON_GPU else 5], async_op=True)
        c10d.world_store().set("at the barrier", "")
        work.wait()
        return total

    real = torch.ops.c10d.barrier
    with mock.patch.object(torch.ops.c10d, "barrier", wraps=real, default=real.default) as stood_in:
        Job().take(loss, after="at the barrier")
    own = [[c10d.accelerator().index or 0]]
    assert [call.kwargs["device_ids"] for call in stood_in.call_args_list] == own * (dist.get_rank() == 0)


def a_first_bucket_that_one_rank_starts_late():
    """Rank 1 does not use the large weight, and so starts its bucket only after a backward that needs rank 0."""
    job, rank = Job(dist.new_group()), dist.get_rank()
    job.model["large"] = large = nn.Parameter(torch.zeros(2**23, device=DEVICE))

    def in_step_with_the_other(_):
        dist.all_reduce(count := torch.ones(1, device=DEVICE))
        assert count.item() == 2

    def loss_fn(rows):
        total = (rows * job.weight).sum()
        total.register_hook(in_step_with_the_other)
        return Sum(total if rank else total + large.sum())

    optimizer = torch.optim.SGD(job.model.parameters(), lr=1)
    with Step(job.model, optimizer, layout=Layout(job.model, data=job.data)) as step:
        step(loss_fn, torch.ones(ROWS, 8, device=DEVICE))
    assert (job.weight.unique().item(), large.unique().item()) == (-2 * ROWS, -1)


def the_guard_knows_the_device_in_the_users_own_loop():
    job = Job()
    with Step(job.model, torch.optim.SGD([job.weight]), layout=Layout(job.model, data=job.data)) as step:
        step._guard.device = torch.device("meta")
        step.scale(job.weight.sum()).backward()
        assert step.apply().applied
        assert step._guard.device == job.weight.device


@pytest.mark.parametrize(
    "case",
    [
        a_full_launch_queue,
        the_launcher_that_holds_the_gil_is_off_on_every_thread_and_for_what_was_compiled_before,
        a_batch_begun_in_the_backward,
        what_queued_kernels_read,
        a_barrier_on_the_ranks_own_device,
        a_first_bucket_that_one_rank_starts_late,
        the_guard_knows_the_device_in_the_users_own_loop,
    ],
)
def test_on_two_ranks(case):
    run(2, case, reuse=True, timeout=90)


def a_batch_that_another_thread_began():
    """gloo has no batches and the CPU no thread in autograd, so a plain thread stands for that one."""
    world, ended, openers = c10d.world(), [], []

    def noting(what):
        return lambda *_: ended.append((what, threading.current_thread().name))

    backend = mock.Mock(supports_coalescing=True, recv=noting("recv"))

    def on_that_thread(device, work):
        assert device == c10d.CPU
        thread = threading.Thread(target=work, name="autograd")
        thread.start()
        thread.join()

    call_log = CallLog(frozenset([0]), {})
    call_log.batch_openers[world.group_name] = -1, c10d.CPU
    distributed_c10d._world.pg_coalesce_state[world] = []
    tensor = {"shape": [1], "dtype": "torch.float32", "device": "cpu"}
    joining = Call("", world.group_name, "recv_", {"tensors": [tensor], "src": 0, "tag": 0}, batched=True)
    with (
        mock.patch.object(c10d, "backends", return_value={"cpu": backend}),
        mock.patch.object(stand_ins, "_on_autograds_thread", on_that_thread),
        mock.patch.object(dist.ProcessGroup, "_end_coalescing", side_effect=noting("end")),
    ):
        assert stand_ins.close_open_batches([joining], call_log) == []
    assert ended == [("recv", "autograd"), ("end", "autograd")]
    assert not distributed_c10d._world.pg_coalesce_state

    def loss(total):
        with pytest.raises(RuntimeError, match="oalescing"):
            world._start_coalescing(c10d.CPU)
        openers.append(dict(intercept._call_log.batch_openers))
        return total

    Job().take(loss, failing=False)
    assert openers == [{world.group_name: (threading.get_ident(), c10d.CPU)}]
    with torch.inference_mode():
        stand_ins._on_autograds_thread(DEVICE, lambda: ended.append(threading.get_ident()))
    assert (ended[-1] != threading.get_ident()) == ON_GPU


def test_a_batch_is_ended_on_the_thread_that_began_it():
    run(2, a_batch_that_another_thread_began, backend="gloo", reuse=not ON_GPU)


def warming():
    """As if gloo connected at first use."""
    made, rank = [], dist.get_rank()

    def make_calls(group, use, *buffers, real=warm_up._make_calls):
        made.append((c10d.ranks_of(group), use))
        real(group, use, *buffers)

    def warmed(layout, **options):
        made.clear()
        trial = Trial(layout, lambda: Net(tied=True), tolerance=2e-2 if options else 1e-4, **options)
        with Strike(trial.part("blocks.2"), "backward", [3]):
            assert trial.follow().retries == 1
        return {ranks: use & ~Use.COLLECTIVES for ranks, use in made}

    row, column, world = (rank & 2, rank | 1), (rank & 1, rank | 2), (0, 1, 2, 3)
    with (
        mock.patch.object(warm_up, "_connects_at_first_use", return_value=True),
        mock.patch.object(warm_up, "_SIZES", (1, 10)),
        mock.patch.object(warm_up, "_make_calls", make_calls),
    ):
        assert warmed(layouts.hsdp, reduce_dtype=torch.bfloat16) == {row: Use.ALL_TO_ALL, column: 0, world: 0}
        assert warmed(layouts.unwrapped) == {}
        assert warmed(layouts.unwrapped, reduce_dtype=torch.bfloat16) == {world: Use.ALL_TO_ALL}
        assert Use.NEIGHBOURS in warmed(layouts.LAYOUTS["1f1b × ddp"][1]).values()
        with mock.patch.object(dist, "send", wraps=dist.send) as send:
            stages = [nn.Linear(2, 2, device=DEVICE) for _ in range(2)]
            Step(Pipeline(stages, group=c10d.world(), inputs=lambda rows: rows, schedule="Interleaved1F1B")).close()
        assert {call.kwargs["group_dst"] for call in send.call_args_list} == {(rank + 1) % 4, (rank - 1) % 4}

        made.clear()
        one_sided = dist.new_group()
        warm_up.warm_up([(one_sided, Use.COLLECTIVES)] * (rank > 0), DEVICE, control_of(world))
        assert not made


def shapes_in_a_pipelines_own_store():
    trial = Trial(layouts.LAYOUTS["1f1b × ddp"][1])
    layout = trial.step.layout
    ports = layout._control.gather("testing", layout._stage_store.port)
    assert [rank for rank in range(4) if ports[rank] == ports[dist.get_rank()]] == sorted(layout._local.stages)
    trial.follow()


def a_group_among_some_ranks_of_a_world_with_a_device():
    three, rank = dist.new_group([0, 1, 2]), dist.get_rank()
    if rank == 3:  # It serves another model.
        return
    world = c10d.world()
    bound = world.bound_device_id = world.bound_device_id or torch.device("cuda", 0)
    model = nn.ModuleDict({("first", "middle", "last")[rank]: nn.Linear(2, 2, bias=False, device=DEVICE)})
    nn.init.ones_(*model.parameters())
    with mock.patch.object(distributed_c10d, "_get_split_source", side_effect=AssertionError("It needs rank 3.")):
        layout = Layout(model, group=three, stages=three, tied=[("first.weight", "last.weight")])
    assert world.bound_device_id == bound
    (weight,) = model.parameters()
    weight.sum().backward()
    layout.sync_grads()
    assert weight.grad.unique().item() == (1 if rank == 1 else 2)


def with_device_id():
    if BACKEND == "nccl":
        rank, store = dist.get_rank(), dist.PrefixStore("bound", c10d.world_store())
        dist.destroy_process_group()
        dist.init_process_group("nccl", store=store, rank=rank, world_size=4, device_id=c10d.accelerator())
    a_group_among_some_ranks_of_a_world_with_a_device()


@pytest.mark.parametrize("case", [warming, shapes_in_a_pipelines_own_store, with_device_id])
def test_on_four_ranks(case):
    if ON_GPU and BACKEND != "nccl":
        pytest.skip("needs NCCL")
    run(4, case, reuse=case is not with_device_id, timeout=90)


def test_a_fused_optimizer_gets_no_divisor_that_must_cross_devices():
    params = [nn.Parameter(torch.zeros(2)) for _ in range(2)]
    optimizer, grads = torch.optim.AdamW(params, fused=True), [torch.ones(2, device="meta"), torch.ones(2)]
    with (
        mock.patch.object(fused_scale._kernels, "scale_") as scale,
        fused_scale.multiplied(optimizer, grads, [0.25] * 2, [False] * 2, watched=False),
    ):
        assert not hasattr(optimizer, "grad_scale")
    assert scale.call_args.args[1] == [0.25] * 2


@needs_gpu
def test_a_fused_optimizer_with_weights_on_the_gpu_and_the_cpu():
    model = nn.ParameterList([torch.ones(2**27, device=DEVICE), torch.ones(8)])
    optimizer = torch.optim.AdamW([{"params": [param]} for param in model], betas=(0.0, 0.9), fused=True)
    step = Step(model, optimizer)
    for count in (3, 7, 2, 5):
        step(lambda _, count=count: Mean(model[0].sum() + model[1].sum().to(DEVICE), count), torch.ones(1))
        assert optimizer.state[model[1]]["exp_avg"].tolist() == pytest.approx([1 / count] * 8)


def on_a_full_device():
    """torch's cache holds all that is free as the first backward starts, so NCCL could allocate nothing."""

    def loss(total):
        dist.barrier()
        if dist.get_rank() == 1:
            fill_the_device()
        dist.barrier()
        return total

    Job().take(lambda total: total, failing=False)  # Loads the kernels, which takes memory too.
    Job(dist.new_group()).take(loss, failing=False)


def fill_the_device():
    held = []
    for size in (2**30, 2**21):
        with contextlib.suppress(torch.OutOfMemoryError):
            while torch.cuda.mem_get_info()[0] > size + 2**22:
                held.append(torch.empty(size, dtype=torch.uint8, device=DEVICE))
    return held


def failures_of_the_libraries():
    def fails_only_as_out_of_memory(call):
        try:
            call()
            torch.cuda.synchronize()
        except RuntimeError as error:
            print(error)
            assert is_out_of_memory(error), error  # noqa: PT017 (it need not fail)

    for searching in (False, True):
        torch.backends.cudnn.benchmark = searching
        convolution = nn.Conv3d(64, 64, 3, padding=1).to(DEVICE, torch.bfloat16)
        images = torch.ones(8 + searching, 64, 32, 64, 64, device=DEVICE, dtype=torch.bfloat16)
        torch.cuda.empty_cache()
        # Room for the output, and none for a workspace.
        allowed = torch.cuda.memory_reserved() + 1.1 * images.nbytes
        torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
        fails_only_as_out_of_memory(functools.partial(convolution, images))
        torch.cuda.set_per_process_memory_fraction(1.0)
    matrix = torch.ones(64, 64, device=DEVICE)
    held = fill_the_device()
    fails_only_as_out_of_memory(lambda: matrix @ matrix)
    assert peak_memory(matrix.device) == torch.cuda.max_memory_allocated() >= sum(map(len, held))


# These two leave no memory for other tests, so `make test-gpu` runs them alone.
@needs_nccl
def test_filling_the_device_before_the_first_bucket():
    run(2, on_a_full_device, timeout=60)


@needs_gpu
def test_filling_the_device_before_cudnn_and_cublas():
    run(1, failures_of_the_libraries, timeout=60)
