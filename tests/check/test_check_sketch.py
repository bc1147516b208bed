"""Sketches add up however a tensor is cut, estimate distances, and keep a recording small."""

import math
import random

import pytest
import torch

from truestep._check.recorder import archive, sketch
from truestep._check.recorder.sketch import HEAD, PEAK, SQUARES


def whole(values, width=sketch.WIDEST):
    return sketch.sketch(values, tuple(values.shape), 0, width)


@pytest.mark.parametrize("seed", range(12))
def test_the_sketches_of_shards_add_up(seed, monkeypatch):
    monkeypatch.setattr(sketch, "_CHUNK", 1000)
    rng = random.Random(seed)
    shape = tuple(rng.randint(1, 45) for _ in range(rng.randint(1, 3)))
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    cut = rng.randint(0, values.numel())
    runs = [
        sketch.sketch(part, shape, start, 256)
        for part, start in zip(values.flatten().tensor_split([cut]), (0, cut), strict=True)
    ]
    dim, shards = rng.randrange(len(shape)), []
    for indices in torch.tensor(rng.sample(range(shape[dim]), shape[dim])).tensor_split(3):
        place = [indices if axis == dim else torch.arange(size) for axis, size in enumerate(shape)]
        shards.append(sketch.sketch(values.index_select(dim, indices), shape, place, 256))
    for parts in (runs, shards):
        torch.testing.assert_close(sum(parts)[HEAD:], whole(values)[HEAD:], rtol=0, atol=1e-11)
        assert float(sum(parts)[SQUARES]) == pytest.approx(float(values.double().square().sum()))
        assert max(part[PEAK] for part in parts) == values.abs().max()
    torch.testing.assert_close(sketch.narrowed(whole(values), 16), whole(values, 16))
    torch.testing.assert_close(whole(values.transpose(0, -1).contiguous().transpose(0, -1)), whole(values))


@pytest.mark.parametrize("pattern", ["noise", "constant", "a column", "a row", "one element"])
def test_a_sketch_keeps_the_norm(pattern):
    values = torch.zeros(512, 1024)
    where = {"a column": (slice(None), 3), "a row": 7, "one element": (400, 9)}.get(pattern, ...)
    values[where] = torch.randn(512, 1024, generator=torch.Generator().manual_seed(0)) if pattern == "noise" else 1
    assert float(whole(values)[HEAD:].norm() / values.norm()) == pytest.approx(1, abs=0.15)


def test_a_small_tensor_is_kept_exactly():
    values = torch.arange(256.0)
    assert whole(values)[HEAD:].abs().tolist() == values.tolist()


class Largest(torch.overrides.TorchFunctionMode):
    """The largest storage that a result has, other than that of `values`."""

    def __init__(self, values):
        self.bytes, self._own = 0, values.untyped_storage().data_ptr()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.untyped_storage().data_ptr() != self._own:
            self.bytes = max(self.bytes, result.untyped_storage().nbytes())
        return result


def test_sketching_allocates_much_less_than_the_tensor():
    values = torch.ones(2048, 4096, dtype=torch.bfloat16).T
    with Largest(values) as largest:
        sketch.sketch(values, (4096, 2048), 0, 256, 0.01)
    assert 0 < largest.bytes < values.nbytes / 3


@pytest.mark.parametrize("world", [1, *(pytest.param(n, marks=pytest.mark.slow) for n in (8, 32)), 128])
def test_a_billion_parameters_take_under_100_megabytes(world, tmp_path):
    """One rank's file of three steps, for the shapes of a GPT-2 of 1.5 billion parameters, times the ranks."""
    with torch.device("meta"):
        layers = [torch.nn.TransformerEncoderLayer(1600, 25, 6400) for _ in range(48)]
        model = torch.nn.Sequential(torch.nn.Embedding(50257, 1600), *layers)
    params = dict(model.named_parameters())
    assert sum(param.numel() for param in params.values()) > 1.5e9
    width = sketch.width_for(world * len(params) * 9)
    parts = [{"names": [name], "shape": p.shape, "ranks": [*range(world)]} for name, p in params.items()]
    writer = archive.Writer(tmp_path / "rank.zip", {})
    for step in (1, 2, 3):
        # Random bits, which do not compress. The count of faint elements is 0 for weights, which does.
        values = torch.rand(len(params), 3, HEAD + width, dtype=torch.float64)
        values[:, ::2, sketch.FAINT] = 0
        frame = {"parts": parts * (step == 1), "entries": [[index, step, True, 0] for index in range(len(params))]}
        writer.append(frame, [values.flatten()])
    assert world * writer.path.stat().st_size < 100e6
    assert math.log2(width).is_integer()
