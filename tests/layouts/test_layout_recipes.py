"""Every recipe of docs/layouts.md moves the weights as one process does."""

import copy
import re
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel

from harness import cut_rows
from harness.experts import experts, mixture_net
from harness.layouts import mesh_of
from harness.model import Net, make_batch
from harness.oracle import Oracle, whole_weights
from harness.ranks import run

PAGE = (Path(__file__).parents[2] / "docs" / "layouts.md").read_text(encoding="utf-8")
BLOCKS = dict(re.findall(r"^#+ ([^\n]+)\n(?:(?!^#+ ).)*?^```python\n(.*?)^```", PAGE, re.S | re.M))
# The others have tests of their own.
(_, PRELUDE), *RECIPES = (each for each in BLOCKS.items() if each[0] not in ("torchtitan", "Images and videos"))


def with_context_attention(net):
    for block in net.blocks.values():
        block.group = mesh_of(a=2, b=2).get_group("b")


# title: (the mesh dimension that splits the rows, or None for all ranks; the model; what the page says it does itself)
tied = partial(Net, tied=True)
GIVEN = {
    "Tensor parallel": (0, tied, None),
    "Sequence and loss parallel": (0, tied, None),
    "Tensor parallel by hand": (0, tied, cut_rows.sequence_by_hand),
    "Context parallel": (0, cut_rows.causal_net, with_context_attention),
    "torch's context parallelism": (0, tied, None),
    "Experts as plain tensors": (None, mixture_net, partial(experts, dense="unwrapped")),
    "Experts as DTensors": (None, mixture_net, partial(experts, held="dtensor", dense="unwrapped")),
    "Pipeline": (1, tied, None),
    "A schedule of your own": (1, tied, None),
    "Two models in one job": (1, tied, None),
}


def follow_recipes():
    rank, batch, names = dist.get_rank(), make_batch(4), {"device": torch.device("cpu")}
    exec(PRELUDE, names)
    for title, code in RECIPES:
        print(title)
        dimension, make_net, prepare = GIVEN.get(title, (None, tied, None))
        net = make_net()
        oracle = Oracle(net, partial(torch.optim.SGD, lr=0.5), clip=1.0)
        stage, setup = copy.deepcopy(net).as_stage(rank // 2, 2), prepare and prepare(net)
        index, parts = (rank, 4) if dimension is None else (divmod(rank, 2)[dimension], 2)
        names |= {"model": net, "stage": stage, "batch": {key: rows.chunk(parts)[index] for key, rows in batch.items()}}
        exec(code, names)
        assert names.pop("report").grad_norm == pytest.approx(oracle.step(batch)[1], rel=1e-5)
        with FullyShardedDataParallel.summon_full_params(names["model"], writeback=False):
            weights = setup.weights() if setup else whole_weights(stage if "(stage" in code else net)
        oracle.assert_same_change(weights)


def test_every_recipe():
    assert len(BLOCKS) == PAGE.count("```python")
    run(4, follow_recipes)
