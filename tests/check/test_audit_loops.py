"""The audit of small loops in this process, its fit, its command and its stored recordings."""

import json
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

from truestep import check
from truestep._check.audit import fit
from truestep._check.cli import main

FIXTURES = Path(__file__).with_name("fixtures")


def small(outputs=3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 12), nn.Dropout(0.1), nn.Tanh(), nn.Linear(12, outputs))


def classified(model, rows, **options):
    return functional.cross_entropy(model(torch.randn(rows, 6)), torch.arange(rows) % 3, **options)


def audited(folder, one_step, model=None):
    model = small() if model is None else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with check.recording(folder, audit=True):
        for index in range(3):
            one_step(model, index)
            optimizer.step()
            optimizer.zero_grad()
    return check.audit_recording(folder)


def in_microbatches(loss, *sizes):
    return lambda model, _: [loss(model, rows).backward() for rows in sizes]


def weights_of(verdict):
    return [row["weight"] for row in verdict.as_dict()["weights"] if row["step"] == (verdict.step or 1)]


LOSSES = {
    "nll_loss": lambda scores: functional.nll_loss(scores.log_softmax(1), torch.arange(len(scores)) % 3),
    "soft labels": lambda scores: nn.CrossEntropyLoss(label_smoothing=0.1)(scores, torch.rand_like(scores).softmax(1)),
    "mse_loss": lambda scores: nn.MSELoss()(scores, torch.rand_like(scores)),
    "l1_loss": lambda scores: functional.l1_loss(scores, torch.rand_like(scores)),
    "huber_loss": lambda scores: functional.huber_loss(scores, torch.rand_like(scores)),
    "with logits": lambda scores: functional.binary_cross_entropy_with_logits(scores, torch.rand_like(scores)),
    "kl_div": lambda scores: functional.kl_div(scores, torch.rand_like(scores), reduction="batchmean") / 3,
    "triplets": lambda scores: functional.triplet_margin_loss(scores, scores * 2, torch.rand_like(scores)),
    "by hand": lambda scores: torch.mean((scores - 1) ** 2),
    "each row's mean": lambda scores: functional.mse_loss(scores, -scores.detach(), reduction="none").mean(1).mean(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_each_loss_shows_its_targets(name, tmp_path):
    def weighed_by(share):
        return in_microbatches(lambda model, rows: LOSSES[name](model(torch.randn(rows, 6))) * share(rows), 2, 6)

    right = audited(tmp_path / "right", weighed_by(lambda rows: rows / 8))
    assert (right.same, weights_of(right)) == (True, pytest.approx([1, 1], rel=1e-5)), right
    wrong = audited(tmp_path / "wrong", weighed_by(lambda _: 1 / 2))
    assert (wrong.cause, weights_of(wrong)) == ("weighting", pytest.approx([2, 2 / 3], rel=1e-5)), wrong


def test_class_weights_are_what_a_mean_divides_by(tmp_path):
    classes = torch.tensor([1.0, 2.0, 5.0])
    share = {2: 3 / 11, 3: 8 / 11}
    step = in_microbatches(lambda model, rows: classified(model, rows, weight=classes) * share[rows], 2, 3)
    assert weights_of(audited(tmp_path, step)) == pytest.approx([1, 1], rel=1e-5)


def test_a_short_window_that_is_divided_as_a_full_one(tmp_path):
    verdict = audited(
        tmp_path, lambda model, index: [(classified(model, 4) / 4).backward() for _ in range(4 - index // 2)]
    )
    assert (verdict.step, verdict.cause, verdict.factor) == (3, "factor", pytest.approx(0.75))
    assert "3 of 4 microbatches" in verdict.explanation


def test_a_sum_over_two_columns_is_not_the_accumulation(tmp_path):
    step = in_microbatches(lambda model, rows: model(torch.randn(rows, 6)).square().sum() / 12, 6, 6)
    verdict = audited(tmp_path, step, small(outputs=2))
    assert (verdict.same, weights_of(verdict)) == (True, pytest.approx([2, 2])), verdict


def test_two_branches_of_one_text_are_one_term(tmp_path):
    def step(model, _):
        for is_last in (False, True):
            if is_last:
                classified(model, 4).backward()
            else:
                classified(model, 4).backward()

    assert audited(tmp_path, step).factor == pytest.approx(2)


def test_one_batch_again_and_again(tmp_path):
    rows = torch.randn(4, 6)
    verdict = audited(
        tmp_path, in_microbatches(lambda model, _: model(rows).square().mean() / 3, 4, 4, 4), small().eval()
    )
    assert (verdict.same, weights_of(verdict)) == (True, pytest.approx([1, 1, 1]))
    assert "gradients are equal" in str(verdict)


def test_a_gan_has_a_loss_for_each_optimizer(tmp_path):
    critic, maker = small(outputs=1), nn.Linear(2, 6)
    optimizers = [torch.optim.Adam(each.parameters()) for each in (critic, maker)]
    criterion, ones = nn.BCEWithLogitsLoss(), torch.ones(4, 1)
    with check.recording(tmp_path, audit=True):
        for _ in range(3):
            critic.zero_grad()
            criterion(critic(torch.randn(4, 6)), ones).backward()
            fake = maker(torch.randn(4, 2))
            criterion(critic(fake.detach()), 1 - ones).backward()
            optimizers[0].step()
            maker.zero_grad()
            criterion(critic(fake), ones).backward()
            optimizers[1].step()
    verdict = check.audit_recording(tmp_path)
    assert verdict.same, verdict
    assert [row["weight"] for row in verdict.as_dict()["weights"]] == pytest.approx([1] * 9)


def test_steps_that_a_scaler_skips_are_no_lost_microbatches(tmp_path):
    model, scaler = small(), torch.amp.GradScaler("cpu", 2.0**21)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with check.recording(tmp_path, steps=1, audit=True):
        for _ in range(8):
            with torch.autocast("cpu", torch.float16):
                scaler.scale(classified(model, 4)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    verdict = check.audit_recording(tmp_path)
    assert (verdict.same, "after an overflow" in str(verdict)) == (True, True), verdict


def test_a_scaler_that_is_stepped_around(tmp_path):
    scaler = torch.amp.GradScaler("cpu", 6.0)
    verdict = audited(tmp_path, lambda model, _: scaler.scale(classified(model, 4)).backward())
    assert (verdict.cause, "a loss scale (6)" in verdict.explanation) == ("factor", True)


def test_many_microbatches_in_bf16_with_one_lost(tmp_path):
    def step(model, _):
        for number in range(24):
            (functional.mse_loss(model(torch.randn(2, 6).bfloat16()).float(), torch.ones(2, 3)) / 24).backward()
            if not number:
                model.zero_grad()

    verdict = audited(tmp_path, step, small().bfloat16())
    assert (verdict.cause, weights_of(verdict)) == ("weighting", pytest.approx([0] + [1] * 23, abs=0.01)), verdict


def by_autograd_grad(model, _):
    for param, grad in zip(
        model.parameters(), torch.autograd.grad(classified(model, 4), [*model.parameters()]), strict=True
    ):
        param.grad = grad


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (in_microbatches(lambda model, rows: classified(model, rows) / 20, *[2] * 20), "20 backwards are too many"),
        (by_autograd_grad, "no backward"),
        (lambda model, _: model(torch.randn(4, 6)).backward(torch.ones(4, 3)), "starts from no loss"),
    ],
)
def test_what_is_not_checked_is_named(step, words, tmp_path):
    with pytest.raises(check.CheckError, match=words):
        audited(tmp_path, step, nn.Linear(6, 3))


def test_optimizers_that_step_inside_the_backward(tmp_path):
    model = small()
    for param in model.parameters():
        own = torch.optim.SGD([param], lr=0.1)
        param.register_post_accumulate_grad_hook(lambda _, own=own: own.step() or own.zero_grad())
    with check.recording(tmp_path, audit=True):
        in_microbatches(classified, 4, 4, 4)(model, 0)
    with pytest.raises(check.CheckError, match="steps inside the backward"):
        check.audit_recording(tmp_path)


def test_an_audit_changes_nothing_and_leaves_nothing_behind(tmp_path):
    def patched():
        return [torch._C._nn.cross_entropy_loss, torch.mean, torch.Tensor.sum, torch.Tensor.mul_, nn.Module.__call__]

    before, step = patched(), in_microbatches(classified, 2, 3)
    audited(tmp_path, step, watched := small())
    optimizer = torch.optim.SGD((alone := small()).parameters(), lr=0.1)
    for _ in range(3):
        step(alone, 0)
        optimizer.step()
        optimizer.zero_grad()
    assert all(map(torch.equal, watched.parameters(), alone.parameters()))
    assert patched() == before


class Centred(nn.Linear):
    def forward(self, rows):
        return functional.linear(rows - torch.mean(rows), self.weight, self.bias)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("convert", [torch.jit.script, torch.fx.symbolic_trace])
def test_a_model_can_be_traced_meanwhile(convert, tmp_path):
    assert audited(tmp_path, lambda model, _: classified(convert(model), 4).backward(), Centred(6, 3))


@pytest.mark.parametrize("seed", range(8))
def test_the_fit_finds_the_coefficients_within_its_own_error(seed):
    generator = torch.Generator().manual_seed(seed)
    draw = lambda *shape: torch.randn(*shape, generator=generator, dtype=torch.float64)  # noqa: E731
    columns = (draw(600, 1) + 0.3 * draw(600, 2 + 5 * seed)) * draw(600, 1).exp()
    wanted = torch.randint(1, 3, (columns.shape[1],), generator=generator).double()
    found = fit.fit(columns, (columns @ wanted).bfloat16().double())
    assert (found.coefficients - wanted).abs().max() <= found.error * wanted.max() < 0.5
    last = draw(600)
    assert fit.share_of(last, columns, (columns @ wanted).bfloat16().double()) == 0
    assert fit.share_of(last, columns, (columns @ wanted + last).float().double()) == pytest.approx(1, rel=1e-4)


def test_the_committed_audit_still_reads_the_same():
    verdict = check.audit_recording(FIXTURES / "format-2-audit")
    assert (verdict.cause, weights_of(verdict)) == ("weighting", pytest.approx([49 / 20, 49 / 52, 49 / 56, 49 / 68]))
    assert check.compare(*[FIXTURES / "format-2-audit"] * 2)


def test_the_command_from_end_to_end(tmp_path, monkeypatch, capsys):
    (tmp_path / "train.py").write_text(
        "import torch\n"
        "from torch.nn.functional import mse_loss\n"
        "model = torch.nn.Linear(16, 1)\n"
        "optimizer = torch.optim.SGD(model.parameters(), lr=0.1)\n"
        "while True:\n"
        "    for _ in range(3):\n"
        "        mse_loss(model(torch.randn(4, 16)), torch.ones(4, 1)).backward()\n"
        "    optimizer.step()\n"
        "    optimizer.zero_grad()\n"
    )
    monkeypatch.chdir(tmp_path)
    assert main(["audit", "--out", "kept", "--json", "v.json", "--", sys.executable, "train.py", "s3cret"]) == 1
    out, written = capsys.readouterr().out, Path("v.json").read_text()
    assert "3.000, which is the accumulation (3)" in out
    assert "train.py:7: mse_loss(model(" in out
    with zipfile.ZipFile("kept/rank-0.zip") as file:
        assert "s3cret" not in out + written + b"".join(map(file.read, file.namelist())).decode("latin-1")
    assert main(["audit", "--recording", "kept", "--json", "-"]) == 1
    assert json.loads(capsys.readouterr().out, parse_constant=pytest.fail) == json.loads(written)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ([], "command is empty"),
        (["--recording", str(FIXTURES / "format-1")], "not recorded for an audit"),
        (["--recording", "kept", "true"], "takes no command"),
        (["--steps", "0", "true"], "1 or more"),
        (["true"], "without an optimizer step"),
    ],
)
def test_what_cannot_be_audited_is_status_2(options, words, capsys):
    assert main(["audit", *options]) == 2
    assert words in capsys.readouterr().err
