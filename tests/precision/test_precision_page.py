"""The examples and the memory table on the precision page."""

import re
from pathlib import Path

import pytest
import torch
from precision_cases import BF16, FP32, Dot, summed

from truestep import Step

PAGE = (Path(__file__).parents[2] / "docs" / "precision.md").read_text(encoding="utf-8")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_examples_run():
    blocks = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})


@pytest.mark.parametrize(("dtype", "grad_dtype"), [(FP32, None), (BF16, None), (BF16, FP32)])
def test_the_bytes_for_each_parameter(dtype, grad_dtype):
    model, gradients = Dot(1, dtype), []
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.register_step_pre_hook(lambda *_: gradients.append(model.weight.grad))
    step = Step(model, optimizer, grad_dtype=grad_dtype)
    step(summed(model), torch.ones(1, 1))
    moments = [value for name, value in optimizer.state[model.weight].items() if name != "step"]
    kinds = [model.weight], gradients, step.state_dict()["masters"].values(), moments
    sizes = [sum(tensor.nbytes for tensor in kind) for kind in kinds]
    assert f"| {' | '.join(map(str, [*sizes, sum(sizes)]))} |" in PAGE
