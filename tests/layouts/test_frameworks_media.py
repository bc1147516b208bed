"""Batches of vision-language models are cut by example, each with its own images."""

import functools
import random
import types

import pytest
import torch
import torch.distributed as dist
from test_layout_recipes import BLOCKS

from harness.faults import Fault
from harness.oracle import Oracle, sgd, whole_weights
from harness.ranks import run
from truestep import Sequences, Step
from truestep._batch import tree
from truestep._batch.media import Media

pytest.importorskip("transformers")
pytest.importorskip("accelerate")
from harness import pictures
from truestep.integrations.transformers import causal_lm_loss

TOLERANCE = 1e-4  # Transformers computes its norms and rotations in fp32, also in the oracle.


def limit_rows(model, most):
    return Fault(model.lm_head, "forward", lambda rows: rows > most)


def oracle_of(model, optimizer=sgd):
    return Oracle(model, optimizer, clip=1.0, loss=lambda model, batches: pictures.whole_loss(model, *batches))


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("qwen", {}),
        ("qwen", {"microbatch": 1}),
        ("llava", {}),
        ("llava", {"split": Sequences(multiple_of=1), "microbatch": 16}),
        ("llava_next", {"microbatch": 1}),
        *(
            pytest.param(case, options, marks=pytest.mark.slow)
            for case in ("qwen2.5", "qwen3", "onevision", "gemma", "idefics", "sounds")
            for options in ({}, {"microbatch": 1})
        ),
    ],
)
def test_a_cut_batch_gives_the_whole_batchs_step(case, options):
    model, batch = (make() for make in pictures.CASES[case])
    oracle, fault = oracle_of(model), limit_rows(model, 2)
    step = Step(model, sgd(model.parameters()), clip=1.0, **options)
    loss_fn = causal_lm_loss(model)
    evaluated = step.evaluate(lambda microbatch: {"loss": loss_fn(microbatch)}, batch)
    oracle.follow(report := step(loss_fn, batch), [dict(batch)], TOLERANCE)
    assert evaluated["loss"] == pytest.approx(report.loss)
    assert not report.spilled
    assert fault.fired or options
    oracle.assert_same_change(whole_weights(model), TOLERANCE)


def follow_recipe():
    model, rank = pictures.qwen(), dist.get_rank()
    oracle = oracle_of(model, functools.partial(torch.optim.SGD, lr=0.5))
    fault, full = limit_rows(model, 2 if rank == 0 else 9), pictures.qwen_batch(pictures.QWEN_ROWS)
    shares = [full, pictures.qwen_batch([[], []])]
    exec(BLOCKS["Images and videos"], names := {"torch": torch, "model": model, "batch": shares[rank]})
    oracle.follow(names["report"], list(map(dict, shares)), TOLERANCE)
    assert fault.fired or rank
    # A rank without rows borrows some, with their images.
    oracle.follow(names["step"](causal_lm_loss(model), None if rank else full), [dict(full)], TOLERANCE)
    oracle.assert_same_change(whole_weights(model), TOLERANCE)


def test_the_fsdp2_recipe_where_one_rank_has_no_images():
    run(2, follow_recipe, frameworks=True)


def media():
    model = torch.nn.Module()
    model.config = types.SimpleNamespace(image_token_id=pictures.IMAGE, video_token_id=pictures.VIDEO)
    return Media([model])


@pytest.mark.parametrize("seed", range(20))
def test_any_rows_get_their_own_patches_and_all_rows_the_batch(seed):
    draw = random.Random(seed)
    grids = [(1, 2, 2), (1, 2, 4), (1, 4, 4), (2, 2, 2), (3, 2, 4)]
    rows = [draw.choices(grids, k=draw.randrange(4)) for _ in range(draw.randint(1, 5))]
    batch = dict(pictures.qwen_batch(rows))
    batch["position_ids"] = batch["input_ids"].expand(3, -1, -1)
    for name, is_video in (("pixel_values", False), ("pixel_values_videos", True)):
        patches = [sum(t * h * w for t, h, w in row if (t > 1) == is_video) for row in rows]
        if name in batch:
            batch[name] = torch.repeat_interleave(torch.tensor(patches))  # Each patch holds its row's number.
    by_row = media().by_row({"inputs": batch})
    torch.testing.assert_close(media().collated(by_row), {"inputs": batch})
    picked = draw.sample(range(len(rows)), draw.randint(1, len(rows)))
    found = media().collated(tree.pick_rows(by_row, picked))["inputs"]
    assert torch.equal(found["position_ids"], batch["position_ids"][:, picked])
    for pixels, grid, is_video in (("pixel_values", "image", False), ("pixel_values_videos", "video", True)):
        own = [(row, (t, h, w)) for row in picked for t, h, w in rows[row] if (t > 1) == is_video]
        assert (pixels in found) == bool(own)
        if own:
            assert found[f"{grid}_grid_thw"].tolist() == [list(each) for _, each in own]
            assert found[pixels].tolist() == [row for row, (t, h, w) in own for _ in range(t * h * w)]


def test_images_that_are_padded_to_one_number_go_by_row_and_are_not_copied():
    batch = pictures.llava_batch([1, 1, 0, 0]) | {"pixel_values": torch.randn(4, 2, 3, 4, 4)}
    found = media().collated(tree.take_rows(media().by_row(batch), 1, 3))
    torch.testing.assert_close(found, tree.take_rows(batch, 1, 3))
    assert found["pixel_values"].data_ptr() == batch["pixel_values"][1].data_ptr()


@pytest.mark.parametrize("fields", [{"pixel_values": torch.zeros(4, 3, 4, 4)}, {"image_sizes": torch.ones(2, 2)}])
def test_a_batch_whose_images_fit_no_rows_stays_as_it_is(fields):
    batch = pictures.llava_batch([2, 1]) | fields
    assert media().by_row(batch) is batch
