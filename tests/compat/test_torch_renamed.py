"""Each private name of torch, renamed in turn on two ranks."""

import contextlib
import importlib
import re
import sys
from functools import partial
from importlib.machinery import SourceFileLoader
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from renaming import OF_TORCH, Renamer, forget, listed, refusal, renamed_in_file, renamed_in_functions
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from harness import layouts
from harness.faults import Fault
from harness.model import Net, make_batch, summed_loss
from harness.oracle import Oracle, sgd
from harness.ranks import run
from truestep import Step, StepError, clip_grad_norm_
from truestep._compat import names, torch_names

FSDP2 = "torch.distributed.fsdp._fully_shard"
BATCH = make_batch(8)


def step_for(setup, **options):
    return Step(setup.model, sgd(setup.parameters()), **options)


def build(setup, optimizer=None, **options):
    Step(setup.model, optimizer and optimizer(setup.parameters()), **options).close()


def train(layout):
    setup = layout(Net())
    with step_for(setup, microbatch=2) as step:
        step(setup.loss_fn, setup.share(BATCH))


def backward(setup, scale=lambda loss: loss):
    share = setup.share(BATCH)
    scale(summed_loss(setup.model(share["tokens"]), share["labels"])).backward()


def assert_untouched(setup):
    weights, start = setup.weights(), dict(Net().named_parameters())
    assert len(weights) == len(start)
    assert all(torch.equal(weight.cpu(), start[name].cpu()) for name, weight in weights.items())


def rename_each():
    renamer = Renamer(OF_TORCH)
    plain = layouts.alone(Net())
    with mock.patch.object(dist, "get_debug_level", return_value=dist.DebugLevel.DETAIL):
        renamer(partial(build, plain))
    for kind in torch_names.FUSED_OPTIMIZERS:
        renamer(partial(build, plain, optimizer=partial(getattr(torch.optim, kind), fused=True)))
    renamer(partial(build, layouts.alone(torch.compile(Net(), backend="eager"))))
    hooked = layouts.ddp(Net())
    hooked.model.register_comm_hook(None, allreduce_hook)
    for setup in (hooked, layouts.composable_ddp(Net())):
        renamer(partial(build, setup))
    for setup in (layouts.fsdp1(Net(), use_orig_params=True), layouts.fsdp(Net())):
        renamer(partial(build, setup, reduce_dtype=torch.bfloat16))
    mesh = layouts.mesh_of(a=1, b=2)
    renamer(partial(build, layouts.alone(layouts.shard(layouts.split_blocks(Net(), mesh["b"]), mesh["a"]))))
    for pipeline in (layouts.pipeline, partial(layouts.pipeline, schedule="InterleavedZeroBubble", per_rank=2)):
        renamer(partial(train, pipeline))
    renamer.assert_none_is_left()


def test_each_name_that_is_renamed_is_refused():
    run(2, rename_each)


def test_the_names_that_are_only_hints_are_still_there():
    hints = [(owner, entry) for owner in names.OWNERS for entry in owner.names if entry.presence == "hint"]
    assert hints
    assert all(names._code_of(importlib.import_module(owner.module)).has(entry) for owner, entry in hints)


def on_rank_1(renamed):
    return renamed if dist.get_rank() == 1 else contextlib.nullcontext()


def rename_each_lazy_name():
    """Only the objects show these renames: the code that is looked at beforehand still has the old name."""
    refused = set()
    for owner, name in [(owner, entry.name) for owner, entry in listed(OF_TORCH) if entry.presence == "lazy"]:
        print(name, flush=True)
        layout = layouts.fsdp if owner.module.startswith(FSDP2) else layouts.fsdp1
        with on_rank_1(renamed_in_functions("torch.distributed.fsdp", name)):
            setup = layout(Net())
            step = step_for(setup, grad_dtype=torch.float32)
            with step, refusal(owner, name, own=dist.get_rank() == 1):
                step(setup.loss_fn, setup.share(BATCH))
            if layout is layouts.fsdp:
                assert_untouched(setup)
        refused.add(name)
    return refused


@pytest.mark.slow
def test_a_lazy_name_is_refused_after_the_first_forward():
    assert all({"_unsharded_param", "_local_shard", "_orig_dtype"} < found for found in run(2, rename_each_lazy_name))


def rename_in_own_loop():
    fsdp1 = layouts.fsdp1, torch_names.FSDP1_BUFFERS, "_local_shard"
    for layout, owner, name in (fsdp1, (layouts.fsdp, torch_names.FSDP2_PARAM, "_unsharded_param")):
        with on_rank_1(renamed_in_functions("torch.distributed.fsdp", name)):
            setup = layout(Net())
            before = [param.detach().clone() for param in setup.parameters()]
            with step_for(setup) as step:
                backward(setup, step.scale)
                with refusal(owner, name, own=dist.get_rank() == 1):
                    step.apply()
            assert all(map(torch.equal, setup.parameters(), before))


def test_a_lazy_name_is_refused_in_a_loop_of_the_users_own():
    run(2, rename_in_own_loop)


def rename_under_an_unlisted_module():
    with renamed_in_functions(FSDP2, "post_forward_order"):
        setup, teacher = layouts.ddp(Net()), layouts.fsdp(Net()).model
        Fault(setup.modules[0].head, "forward", lambda rows: dist.get_rank() == 1)

        def loss_fn(microbatch):
            with torch.no_grad():
                teacher(microbatch["tokens"])
            return setup.loss_fn(microbatch)

        with pytest.raises(StepError, match="FSDPCommContext has no post_forward_order"):
            step_for(setup)(loss_fn, setup.share(BATCH))
        assert_untouched(setup)


def test_an_unlisted_module_that_could_not_be_reset_is_refused():
    run(2, rename_under_an_unlisted_module)


def rename_throughout_fsdp2(folder):
    with renamed_in_functions(FSDP2, "_unsharded_param"):
        setup = layouts.fsdp(Net())
        fault = Fault(setup.modules[0].blocks["1"], "backward", lambda rows: rows > 2 and dist.get_rank() == 1)
        # The step whose retry would add the failed attempt's gradients to its own.
        with step_for(setup) as step, refusal(torch_names.FSDP2_PARAM, "_unsharded_param", own=True):
            step(setup.loss_fn, setup.share(BATCH))
        assert_untouched(setup)

        # Where the files have the new name too, no Step is built.
        for path, module in list(sys.modules.items()):
            if path.startswith(f"{FSDP2}."):
                copy = folder / f"{dist.get_rank()}.{path}.py"
                source = Path(module.__file__).read_text(encoding="utf-8")
                copy.write_text(re.sub(r"\b_unsharded_param\b", "_unsharded_param_v2", source), encoding="utf-8")
                module.__spec__.loader = SourceFileLoader(path, str(copy))
        forget()
        with refusal(torch_names.FSDP2_PARAM, "_unsharded_param", own=True):
            step_for(setup)

        # FSDP2 itself works on, and so does a clip, which has no use for the name.
        fault.remove()
        backward(setup)
        oracle = Oracle(Net(), loss=lambda model, batch: (summed_loss(model(batch["tokens"]), batch["labels"]), 2))
        assert clip_grad_norm_(setup.model, 1.0).item() == pytest.approx(oracle.step(BATCH)[1], rel=1e-5)


def test_unsharded_param_renamed_throughout_fsdp2(tmp_path):
    run(2, rename_throughout_fsdp2, tmp_path)


def rename_what_is_not_used():
    for layout, module, name in (
        (layouts.ddp, f"{FSDP2}._fsdp_param", "_unsharded_param"),
        (layouts.fsdp, f"{FSDP2}._fsdp_param_group", "_orig_dtype"),
        (layouts.fsdp, "torch.optim.sgd", "grad_scale"),
    ):
        setup, oracle = layout(Net()), Oracle(Net())
        with renamed_in_file(module, name):
            forget()
            with step_for(setup) as step:
                oracle.follow(step(setup.loss_fn, setup.share(BATCH)), BATCH)
        oracle.assert_same_change(layouts.whole_weights(*setup.modules))


def test_a_name_of_a_feature_that_is_not_used_is_not_refused():
    run(2, rename_what_is_not_used)
