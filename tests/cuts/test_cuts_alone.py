"""Cuts that would change the step are not made, and others are, in one process."""

import functools
import logging
import random
import types

import numpy as np
import pytest
import torch
from scarcity import Beside, Memory, mlp, rows_of, squares
from torch import nn
from torch.distributions import Beta, Gamma
from torch.nn.functional import cross_entropy, logsigmoid, normalize
from torch.utils.data import default_collate

from truestep import Cat, Mean, Step, Sum
from truestep._step.switches import switches_of


def contrast(first, second):
    scores = normalize(first) @ normalize(second).T * 5
    return Mean(cross_entropy(scores, torch.arange(len(scores)), reduction="sum"), len(scores))


def negatives(model, x):
    return contrast(model(x), model(x.flip(1)))


def noisy_views(model, x):
    return contrast(model(x + 0.3 * torch.randn_like(x)), model(x + 0.3 * torch.randn_like(x)))


def stacked_pairs(model, x):
    chosen, rejected = model(x).sum(1).chunk(2)
    return Mean(-logsigmoid(chosen - rejected).sum(), len(chosen))


def stacked_pairs_at_the_reference(model, x):
    """Every margin is zero, so only the gradients tell."""
    chosen, rejected = ((scores := model(x).sum(1)) - scores.detach()).chunk(2)
    return Mean(-logsigmoid(chosen - rejected).sum(), len(chosen))


def prior_preservation(model, x):
    own, prior = (model(x) - torch.randn(len(x), 4)).square().chunk(2)
    return Mean((own.mean() + 0.3 * prior.mean()) * len(x), len(x))


def mixup(model, x):
    share = Beta(2.0, 2.0).sample()
    return squares(model, share * x + (1 - share) * x[torch.randperm(len(x))])


def mixup_by_numpy(model, x):
    return squares(model, 0.7 * x + 0.3 * x[np.random.RandomState(len(x)).permutation(len(x))])


def mixup_by_sorting(model, x):
    return squares(model, 0.7 * x + 0.3 * x[torch.rand(len(x)).argsort()])


def with_unit_noise(x):
    """It is NaN if all draws are equal."""
    return x + 0.1 * (noise := torch.randn_like(x)) / noise.std(1, keepdim=True)


def with_ragged_noise(x):
    """How much it draws goes by the rows' values."""
    steps = torch.from_numpy(np.random.choice([-0.05, 0.05], size=int((x > 0).sum()))).float()
    return x + torch.zeros_like(x).masked_scatter(x > 0, steps)


def by_position(scale):
    def loss(model, x):
        weights = torch.where(torch.arange(len(x)) < len(x) / 2, 1.0, 0.3)
        return Mean((model(x * scale(len(x))[:, None]).square().sum(1) * weights).sum(), len(x))

    return loss


def sometimes_centred(model, x):
    return squares(model, x - x.mean(0) if torch.rand(()) < 0.1 else x)


def mean_of_means(model, x):
    return Mean(model(x).square().mean(), 1)


def balance(model, x):
    """As a router's loss, it is a small part of the whole, and reaches few weights."""
    hidden = model[0](x)
    shares = torch.softmax(model[2](hidden.detach()), 1).mean(0)
    return Mean(100 * hidden.square().sum() + 0.1 * shares.square().sum() * len(x), len(x))


def far_apart(model, x):
    """Only the first and last of eight rows are coupled."""
    marked = model(x[x[:, 0] > 50] / 100)
    return Mean(model(x.clamp(max=3)).square().sum() + marked.sum(0).square().sum(), len(x))


def marked_rows():
    x = rows_of(8)
    x[[0, 7], 0] = 100
    return x


class Centred(nn.Module):
    """It keeps a running mean, which this forward does not read."""

    def __init__(self, persistent=True):
        super().__init__()
        self.register_buffer("centre", torch.zeros(16), persistent=persistent)

    def forward(self, x):
        self.centre = 0.9 * self.centre + 0.1 * x.detach().mean(0)
        return x


class KeepsLast(nn.Module):
    def forward(self, x):
        self.last, self.largest, self.calls = x.detach(), x.max().item(), getattr(self, "calls", 0) + 1
        return x


COUPLED = {
    "in-batch negatives": (mlp, negatives, "the summed loss"),
    "noisy views": (mlp, noisy_views, "the summed loss"),
    "stacked pairs": (mlp, stacked_pairs, "fails with|the summed loss|the count"),
    "stacked pairs, equal losses": (mlp, stacked_pairs_at_the_reference, "fails with|the gradient of|the count"),
    "prior preservation": (mlp, prior_preservation, "fails with|the summed loss"),
    "mixup": (mlp, mixup, "the summed loss"),
    "mixup by NumPy": (mlp, mixup_by_numpy, "the summed loss"),
    "mixup by sorted draws": (mlp, mixup_by_sorting, "the summed loss"),
    "positions, with Beta": (mlp, by_position(lambda n: Beta(2.0, 2.0).sample((n,))), "the summed loss"),
    "positions, with a multinomial": (mlp, by_position(lambda n: torch.ones(9).multinomial(n, True)), "the summed"),
    "a mean of means": (mlp, mean_of_means, "the count is 1 against 2"),
    "a router's balance": (mlp, balance, "the gradient of '2\\."),
    "rows far apart": (mlp, far_apart, "the summed loss"),
    "BatchNorm": (lambda: mlp(nn.BatchNorm1d(16)), squares, "BatchNorm"),
    "a running mean": (lambda: mlp(Centred()), squares, "the change in Centred.centre"),
    "one that is not saved": (lambda: mlp(Centred(persistent=False)), squares, "the change in Centred.centre"),
}


@pytest.mark.parametrize("name", COUPLED)
def test_a_loss_that_couples_rows_is_spilled_whole_or_refused(name):
    build, loss, suspect = COUPLED[name]
    batch = marked_rows() if loss is far_apart else rows_of(8)
    Beside(build(), loss, Memory(4, spilled=4 if loss is not far_apart else 8), spill=False).refuses(
        batch, f"(?s)({suspect}).*split=.*a fixed microbatch="
    )
    run = Beside(build(), loss, Memory(4))
    report = run.follow(batch)
    assert (report.microbatch, report.retries) == (8, 1)
    assert report.spilled > 0
    assert run.follow(batch).retries == 0


def test_a_coupling_that_is_drawn_rarely_is_found():
    run = Beside(mlp(), sometimes_centred, Memory(4))
    assert {run.follow(rows_of(8)).microbatch for _ in range(3)} == {8}


def test_a_forbidden_cut_is_dropped_where_the_batch_fits(caplog):
    run = Beside(mlp(), negatives, Memory(100))
    state = run.step.state_dict()
    state["microbatch"] |= {"size": 4}
    run.step.load_state_dict(state)
    for _ in range(3):
        report = run.follow(rows_of(8))
        assert (report.microbatch, report.retries, report.spilled) == (8, 0, 0)
    assert len([line for line in caplog.messages if "will not be cut" in line]) == 1


def test_rows_far_apart_are_not_parted_after_resuming():
    first, resumed = (Beside(mlp(), far_apart, Memory(4)) for _ in range(2))
    first.follow(marked_rows())
    resumed.step.load_state_dict(first.step.state_dict())
    assert resumed.follow(marked_rows()).microbatch == 8


def test_a_fixed_size_and_check_cuts_accept_the_cut():
    for options in ({"microbatch": 4}, {"check_cuts": False}):
        run = Beside(mlp(nn.BatchNorm1d(16)), negatives, Memory(4), **options)
        assert run.step(run.loss_fn, rows_of(8)).microbatch == 4
        assert [rows for rows in run.memory.seen if rows != 8] == [4, 4]


def test_pairs_of_adjacent_rows_are_cut_between_the_pairs():
    def adjacent(model, x):
        chosen, rejected = model(x).sum(1).view(-1, 2).unbind(1)
        return Mean(-logsigmoid(chosen - rejected).sum(), len(chosen))

    run = Beside(mlp(), adjacent, Memory(3))
    report = run.follow(rows_of(12))
    assert (report.microbatch, report.spilled) == (2, 0)
    run.memory.rows = 1
    report = run.follow(rows_of(12))
    assert (report.microbatch, report.spilled > 0) == (2, True)


def test_a_term_that_starts_after_a_warm_up_is_never_cut():
    steps = [0]

    def warming(model, x):
        loss = squares(model, x)
        return loss if steps[0] < 5 else Mean(loss.total + negatives(model, x).total, loss.count)

    run = Beside(mlp(), warming, Memory(4))
    for steps[0] in range(7):
        assert run.follow(rows_of(8)).microbatch == (4 if steps[0] < 5 else 8)


def test_a_weight_that_grows_from_zero_is_found_at_the_next_doubling():
    weight = [0.0]
    run = Beside(mlp(), lambda m, x: Mean(squares(m, x).total + weight[0] * negatives(m, x).total, len(x)), Memory(4))
    assert [run.follow(rows_of(8)).microbatch for _ in range(3)] == [4] * 3
    weight[0] = 1.0
    assert run.follow(rows_of(8)).microbatch == 8


def test_a_head_that_few_rows_reach_is_tried_on_those():
    def loss(model, batch):
        total = model["main"](batch["x"]).square().sum()
        if len(rare := batch["x"][batch["rare"]]):
            total = total + model["rare"](rare).mean(0).square().sum()
        return Mean(total, len(batch["x"]))

    run = Beside(nn.ModuleDict({"main": mlp(), "rare": mlp()}), loss, Memory(4, spilled=4), lambda b: len(b["x"]))
    for _ in range(2):
        assert run.follow({"x": rows_of(8), "rare": torch.zeros(8, dtype=torch.bool)}).microbatch == 4
    run.refuses({"x": rows_of(8), "rare": torch.arange(8) >= 4}, "could change the result")


def test_another_function_and_another_mode_are_tried_anew():
    model, memory = mlp(nn.BatchNorm1d(16)).eval(), Memory(4)
    step = Step(model, torch.optim.SGD(model.parameters(), lr=0.1))

    def through(loss):
        return lambda x: memory.take(len(x)) or loss(model, x)

    assert [step(through(squares), rows_of(8)).microbatch for _ in range(2)] == [4, 4]
    assert step(through(negatives), rows_of(8)).microbatch == 8
    model.train()
    assert step(through(squares), rows_of(8)).microbatch == 8


SETTINGS = {"centred": False}


@pytest.mark.parametrize("place", ["batch", "keyword", "global", "attribute"])
def test_a_switch_that_changes_the_loss_is_tried_anew(place, monkeypatch):
    """The coupling comes before the model, so the graph stays as it was."""
    model, memory, config = mlp(), Memory(4), types.SimpleNamespace(share=0.0)
    step = Step(model, torch.optim.SGD(model.parameters(), lr=0.01))

    def loss_fn(batch, *, task):
        memory.take(len(x := batch["x"]))
        is_centred = "centred" in (batch["task"], task) or SETTINGS["centred"] or config.share
        return squares(model, x - x.mean(0) if is_centred else x)

    def size(switched):
        monkeypatch.setitem(SETTINGS, "centred", switched == "global")
        config.share = 0.5 * (switched == "attribute")
        in_batch, task = ("centred" if switched == each else "plain" for each in ("batch", "keyword"))
        return step(functools.partial(loss_fn, task=task), {"x": rows_of(8), "task": np.str_(in_batch)}).microbatch

    assert [size(each) for each in (None, None, place, None)] == [4, 4, 8, 4]


def test_a_name_for_each_batch_is_soon_no_switch():
    words = {}
    assert len({switches_of(squares, {"name": str(number), "step": number + 1}, words) for number in range(50)}) == 9


@pytest.mark.parametrize(("calm_steps", "rows"), [(2, [4, 5, 6, 7, 8]), (3, [5, 6, 14]), (2, [5, 14])], ids=str)
def test_a_term_that_only_later_microbatches_have_is_found(calm_steps, rows):
    def loss(model, batch):
        total = model(batch["x"]).square().sum()
        if batch["rare"].any():
            total = total + model(batch["x"][batch["rare"]]).mean(0).square().sum()
        return Mean(total, len(batch["x"]))

    run = Beside(mlp(), loss, Memory(4), lambda batch: len(batch["x"]))
    for _ in range(calm_steps):
        assert run.follow({"x": rows_of(16), "rare": torch.arange(16) < 0}).microbatch == 4
    assert run.follow({"x": rows_of(16), "rare": torch.isin(torch.arange(16), torch.tensor(rows))}).microbatch == 16


def test_trials_grow_rare_and_are_no_retries():
    run = Beside(mlp(), squares, Memory(4))
    tried = []
    for number in range(1, 18):
        run.memory.seen = []
        assert run.follow(rows_of(8)).retries == (number == 1)
        tried += [number] * (run.memory.seen != [4, 4])
    assert tried == [1, 2, 4, 8, 16]


def test_where_only_one_row_fits():
    assert Beside(mlp(), squares, Memory(1, spilled=2)).follow(rows_of(4)).microbatch == 1
    assert Beside(mlp(), squares, Memory(1, spilled=2), spill=False).follow(rows_of(4)).microbatch == 1
    Beside(mlp(), negatives, Memory(1, spilled=2), spill=False).refuses(rows_of(4), "the summed loss")
    Beside(mlp(), squares, Memory(1, spilled=1)).refuses(rows_of(4), "(?s)Not even two rows fit.*microbatch=1")


def test_an_earlier_trial_stands_when_a_later_one_does_not_fit():
    run = Beside(mlp(), squares, Memory(4))
    run.follow(rows_of(8))
    run.memory.rows = run.memory.spilled = 1
    assert run.follow(rows_of(8)).microbatch == 1
    run.memory.rows = run.memory.spilled = 0
    run.refuses(rows_of(8), "even at one row per microbatch, with its saved tensors spilled")


def test_code_that_goes_wrong_at_one_row_is_found_when_it_matters():
    def squeezing(model, x):
        return Mean(model(x).square().sum(), len(model(x).squeeze()))

    run = Beside(mlp(), squeezing, Memory(8))
    assert run.follow(rows_of(16)).microbatch == 8
    run.memory.rows = 1
    assert run.follow(rows_of(16)).microbatch > 1


def samples():
    return [(row, "a" * (1 + index)) for index, row in enumerate(rows_of(8))]


def by_name(model, batch):
    x, names = batch
    weights = torch.tensor([float(len(name)) for name in names])
    return Mean((model(x).square().sum(1) * weights[: len(x)]).sum(), len(x))


def images_and_masks(model, batch):
    images, masks = batch
    return Mean(
        sum((model(image) * mask[:, :4]).square().sum() for image, mask in zip(images, masks, strict=True)), len(images)
    )


def list_of_samples(model, batch):
    ids = torch.stack([sample["ids"] for sample in batch])
    errors = model(ids[:, :-1, None].expand(-1, -1, 6)) - ids[:, 1:, None]
    return Mean(errors.square().sum(), errors.shape[0] * errors.shape[1])


def zipped(channels):
    return tuple(zip(*[(rows_of(channels, seed=i), rows_of(channels, seed=9 + i)) for i in range(4)], strict=True))


# name: (the batch, its loss, its true number of rows)
FORMS = {
    "collated strings": (default_collate(samples()), by_name, lambda batch: len(batch[0])),
    "zipped samples": (zipped(3), images_and_masks, lambda batch: len(batch[0])),
    "zipped samples of one channel": (zipped(1), images_and_masks, lambda batch: len(batch[0])),
    "a list of samples": ([{"ids": rows_of(1, seed=i)[0]} for i in range(4)], list_of_samples, len),
    "samples with an optional field": (
        [{"ids": rows_of(1, seed=i)[0], "note": None if i else "first"} for i in range(4)],
        list_of_samples,
        len,
    ),
    "a pair of tensors": ((rows_of(4), rows_of(4, seed=2)), lambda m, b: squares(m, b[0] * b[1]), lambda b: len(b[0])),
    "an image's size": (
        {"x": rows_of(4), "size": (1, 2, 3, 4)},
        lambda m, b: squares(m, b["x"] * b["size"][3]),
        lambda b: len(b["x"]),
    ),
}


@pytest.mark.parametrize("microbatch", ["auto", 2])
@pytest.mark.parametrize("name", FORMS)
def test_a_form_with_one_sensible_reading_is_cut_by_it(name, microbatch):
    batch, loss, rows = FORMS[name]
    if name.endswith("one channel") and microbatch == 2:
        pytest.skip("read as one row, it is not cut")
    run = Beside(mlp(), loss, Memory(2), rows, microbatch=microbatch)
    for _ in range(3):
        report = run.follow(batch)
        assert (report.microbatch, report.spilled) == (2, 0)
    assert (report.retries, run.memory.seen[-1]) == (0, 2)


def test_a_count_that_is_a_field_of_the_whole_batch():
    def loss(model, batch):
        return Mean(squares(model, batch["x"]).total, batch["ntokens"])

    batch, rows = {"x": rows_of(8), "ntokens": 8}, lambda batch: len(batch["x"])
    assert Beside(mlp(), loss, Memory(2), rows).follow(batch).microbatch == 8
    Beside(mlp(), loss, Memory(2, spilled=2), rows).refuses(batch, "The count is batch\\['ntokens'\\]")
    Beside(mlp(), loss, Memory(8), rows, microbatch=2).refuses(batch, "batch\\['ntokens'\\]", ValueError)
    by_chance = Beside(mlp(), lambda m, b: squares(m, b["x"]), Memory(8), rows, microbatch=4)
    assert by_chance.follow({"x": rows_of(8), "width": 4}).count == 8


def test_a_field_that_carries_a_graph():
    def of_field(detached):
        return lambda model, batch: squares(model, batch["h"].detach() if detached else batch["h"])

    def take(detached=False, memory=None, **options):
        source, model, memory = rows_of(8).requires_grad_(), mlp(), memory or Memory(4)
        step = Step(model, torch.optim.SGD(model.parameters(), lr=0.1), **options)
        report = step(lambda b: memory.take(len(b["h"])) or of_field(detached)(model, b), {"h": source.tanh()})
        return report, source.grad

    (spilled, grad), (_, wanted) = take(), take(memory=Memory(8))
    assert spilled.microbatch == 8
    assert torch.equal(grad, wanted)
    assert take(detached=True)[0].microbatch == 4
    remedy = "batch\\['h'\\] carries a graph.*Compute it inside loss_fn"
    with pytest.raises(torch.OutOfMemoryError, match=remedy):
        take(spill=False)
    with pytest.raises(ValueError, match=remedy):
        take(microbatch=4)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("kind", ["nested", "sparse_csr"])
def test_a_field_that_torch_cannot_cut(kind):
    field = (
        rows_of(8).to_sparse_csr()
        if kind != "nested"
        else torch.nested.as_nested_tensor(list(rows_of(8)[:, None]), layout=torch.jagged)
    )
    model = mlp()

    def take(memory, **options):
        def loss_fn(batch):
            memory.take(batch["x"].size(0))
            return squares(model, batch["x"].values() if kind == "nested" else batch["x"].to_dense())

        return Step(model, torch.optim.SGD(model.parameters(), lr=0.1), **options)(loss_fn, {"x": field})

    assert take(Memory(4)).count == 8
    with pytest.raises(torch.OutOfMemoryError, match=f"batch\\['x'\\] is a {kind} tensor") as caught:
        take(Memory(4, spilled=4))
    assert "one row" not in str(caught.value)
    with pytest.raises(TypeError, match="Pass a list of its rows"):
        take(Memory(4), microbatch=4)


def test_rows_is_not_called_on_what_split_returns():
    def split(rows, size):
        return [{"x": torch.stack(rows[at : at + size])} for at in range(0, len(rows), size)]

    model, memory = mlp(), Memory(4)
    step = Step(model, torch.optim.SGD(model.parameters(), lr=0.1), split=split, rows=len)
    report = step(lambda batch: memory.take(len(batch["x"])) or squares(model, batch["x"]), list(rows_of(8)))
    assert (report.microbatch, report.count) == (4, 8)
    report = step(lambda batch: memory.take(len(batch["x"])) or negatives(model, batch["x"]), list(rows_of(8)))
    assert (report.microbatch, report.spilled > 0) == (8, True)


class StochasticDepth(nn.Linear):
    def forward(self, x):
        return x + super().forward(x) * x.new_empty(len(x), 1).bernoulli_(0.8) / 0.8


class LayerDrop(nn.Linear):
    def forward(self, x):
        return x if random.random() < 0.3 else x + super().forward(x)


class Lora(nn.Linear):
    def __init__(self):
        super().__init__(16, 16)
        self.down, self.up = nn.Linear(16, 2, bias=False), nn.Linear(2, 16, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return super().forward(x) + self.up(self.down(x))


class Attention(nn.TransformerEncoderLayer):
    def forward(self, x):
        return super().forward(x.view(len(x), 4, 4)).flatten(1)


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x.view(len(x), 4, 4))[0].flatten(1)


def diffusion(model, x):
    time, noise = torch.randint(1000, (len(x), 1)) / 1000, torch.randn_like(x)
    return Mean((model((1 - time) * x + time * noise) - noise[:, :4]).square().sum(), len(x))


def masked_by_numpy(model, x):
    starts = np.random.randint(6, size=len(x))
    return squares(model, x * (torch.arange(6) != torch.from_numpy(starts)[:, None]))


def noise_that_nothing_repeats(model, x):
    return squares(model, x + torch.from_numpy(np.random.default_rng().normal(size=x.shape)).float())


def sampled(model, x):
    scores = model(x)
    return Mean(cross_entropy(scores, torch.multinomial(scores.softmax(1), 1)[:, 0], reduction="sum"), len(x))


def in_bf16(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        return Mean(model(x).float().square().sum(), len(x))


def penalised(model, x):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return Mean(slope.square().sum(), len(x))


HARMLESS = {
    "dropout": (lambda: mlp(nn.Dropout(0.3), nn.AlphaDropout(0.2)), squares),
    "stochastic depth": (lambda: mlp(StochasticDepth(16, 16), LayerDrop(16, 16)), squares),
    "attention": (lambda: mlp(Attention(4, 2, 8, dropout=0.2, batch_first=True)), squares),
    "an RNN": (lambda: mlp(Recurrent(4, 4, 2, dropout=0.3, batch_first=True)), squares),
    "LoRA": (lambda: mlp(Lora()), squares),
    "norms of each row": (
        lambda: mlp(nn.Unflatten(1, (2, 8)), nn.InstanceNorm1d(2), nn.GroupNorm(1, 2), nn.Flatten()),
        squares,
    ),
    "attributes that are overwritten": (lambda: mlp(KeepsLast()), squares),
    "diffusion": (mlp, diffusion),
    "masks by NumPy": (mlp, masked_by_numpy),
    "noise that nothing repeats": (mlp, noise_that_nothing_repeats),
    "noise that goes by the values": (mlp, lambda model, x: squares(model, with_ragged_noise(x))),
    "draws that may not be equal": (mlp, lambda model, x: squares(model, x @ torch.randn(6, 6).inverse() / 9)),
    "a sampler that rejects": (
        lambda: mlp(nn.RReLU()),
        lambda m, x: Mean(Gamma(m(x).exp(), 1.0).rsample().sum(), len(x)),
    ),
    "sampled labels": (mlp, sampled),
    "bf16": (mlp, in_bf16),
    "a gradient penalty": (mlp, penalised),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_no_false_alarm_and_no_trace(name):
    def train(**options):
        build, loss = HARMLESS[name]
        torch.manual_seed(0)
        run = Beside(build(), loss, Memory(4), **options)
        random.seed(0), np.random.seed(0)
        reports = [run.step(run.loss_fn, rows_of(8, seed=seed) / 4) for seed in range(2)]
        assert [(report.microbatch, report.spilled) for report in reports] == [(4, 0)] * 2
        return run.model.state_dict()

    tried, untried = train(), train(check_cuts=False)
    if name != "noise that nothing repeats":
        torch.testing.assert_close(tried, untried, rtol=0, atol=0)


@pytest.mark.parametrize(
    "loss",
    [
        lambda model, x: negatives(model, x * torch.from_numpy(np.random.choice([0.5, 1.0], size=x.shape)).float()),
        lambda model, x: negatives(model, with_unit_noise(x)),
        lambda model, x: negatives(model, with_ragged_noise(x)),
        lambda model, x: mean_of_means(model, x * torch.from_numpy(np.random.choice(3, size=x.shape))),
        by_position(lambda rows: torch.from_numpy(np.random.rand(rows)).float()),
    ],
    ids=["by place", "NaN when held", "by the values", "a count", "positions, with NumPy"],
)
def test_a_coupling_is_found_under_noise_that_is_hard_to_hold(loss):
    run = Beside(mlp(), loss, Memory(4))
    assert run.step(run.loss_fn, rows_of(8)).microbatch == 8


OWN_GENERATORS = {
    "NumPy": (np.random.default_rng, lambda own, rows: own.permutation(rows)),
    "NumPy's older one": (np.random.RandomState, lambda own, rows: own.permutation(rows)),
    "Python": (random.Random, lambda own, rows: own.sample(range(rows), rows)),
    "torch": (torch.Generator().manual_seed, lambda own, rows: torch.randperm(rows, generator=own)),
}


@pytest.mark.parametrize("name", OWN_GENERATORS)
def test_a_generator_of_the_users_own_hides_no_coupling_and_keeps_no_trace(name):
    seeded, order = OWN_GENERATORS[name]

    def take(loss, **options):
        own = seeded(0)
        run = Beside(mlp(), lambda model, x: loss(model, x, torch.as_tensor(order(own, len(x)))), Memory(4), **options)
        return run.step(run.loss_fn, rows_of(8)).microbatch, list(order(own, 20))

    def noisy(model, x, numbers):
        return squares(model, x * (1 + numbers[:, None] * 1e-9))

    assert take(lambda model, x, partners: squares(model, x + 0.3 * x[partners]))[0] == 8
    assert take(noisy) == take(noisy, check_cuts=False)


def test_values_that_are_only_stored_in_8_bits_hide_no_coupling():
    ones = torch.ones(2, 6).to(torch.float8_e5m2)
    run = Beside(mlp(), lambda model, x: balance(model, x * ones[0].float()), Memory(4))
    assert run.follow(rows_of(8)).microbatch == 8


def test_a_reading_that_does_not_fit_is_not_taken_for_the_better():
    def regression(**options):
        loss = lambda model, batch: Mean((model(batch[0]) - batch[1]).square().sum(), len(batch[0]))  # noqa: E731
        return Beside(mlp(nn.BatchNorm1d(16)), loss, Memory(4, spilled=4), lambda batch: len(batch[0]), **options)

    batch, fixed = (rows_of(8), rows_of(8, width=4)), regression(microbatch=4)
    assert fixed.step(fixed.loss_fn, batch).microbatch == 4
    regression().refuses(batch, "BatchNorm")
    samples, loss, rows = FORMS["a list of samples"]
    assert Beside(mlp(), loss, Memory(1, spilled=1), rows, microbatch=1).follow(samples).microbatch == 1


def test_evaluate_tries_its_cuts():
    model, memory, x = mlp(), Memory(4, spilled=4), rows_of(8)

    def evaluate(metric):
        return Step(model).evaluate(lambda x: memory.take(len(x)) or {"metric": metric(x)}, x)["metric"]

    torch.testing.assert_close(evaluate(lambda x: Cat(model(x))), model(x))
    assert evaluate(lambda x: Cat([str(row) for row in x])) == [str(row) for row in x]
    assert len(evaluate(lambda x: Cat([torch.ones(len(x)) for _ in x]))) == 8  # Each is padded as its microbatch is.
    for metric in (
        lambda x: negatives(model, x),
        lambda x: Sum(x.std()),
        lambda x: Cat(model(x).softmax(0)),
        lambda x: Cat(model(x).softmax(0).masked_fill(torch.arange(4) == 0, -torch.inf)),
        lambda x: Cat(model(x).softmax(0).tolist()),
        lambda x: Cat([{"scores": row} for row in model(x).softmax(0)]),
    ):
        with pytest.raises(torch.OutOfMemoryError, match="'metric'"):
            evaluate(metric)


def test_the_size_follows_the_batch(caplog):
    caplog.set_level(logging.ERROR)
    torch.manual_seed(0)
    model = nn.Linear(6, 1)
    step = Step(model, torch.optim.SGD(model.parameters(), lr=0.01))

    def loss_fn(x):
        Memory(32).take(len(x) * x.shape[1])
        return squares(model, x)

    for long, fits in ((16, 2), (64, 1)):
        for number in range(45):
            report = step(loss_fn, torch.randn(16, long if number % 20 == 1 else 2, 6))
            assert report.microbatch == (fits if number % 20 == 1 else 16)
            assert (report.spilled > 0) == (number % 20 == 1 and long > 32)
            assert not report.retries or number == 1
    resumed = Step(model, torch.optim.SGD(model.parameters(), lr=0.01))
    resumed.load_state_dict(step.state_dict())
    reports = [resumed(loss_fn, torch.randn(16, length, 6)) for length in (16, 2)]
    assert [(report.microbatch, report.retries) for report in reports] == [(2, 0), (16, 0)]
