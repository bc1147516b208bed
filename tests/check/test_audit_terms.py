"""Right loops that look wrong to an audit, and wrong ones that look right, on a language model in this process."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from truestep import check


def batch(rows=4, length=8, uneven=False):
    tokens, labels = torch.randint(30, (2, rows, length))
    return tokens, labels.masked_fill(uneven & (torch.arange(length) > torch.randint(1, length, (rows, 1))), -100)


def entropy(scores, labels, **options):
    return functional.cross_entropy(scores.flatten(0, 1), labels.flatten(), **options)


def square(scores):
    return functional.mse_loss(scores, torch.zeros_like(scores))


def focal(scores, labels):
    each = entropy(scores, labels, reduction="none")
    return (0.25 * (1 - (-each).exp()) ** 2 * each).mean()


def by_noise(scores, _):
    each = functional.mse_loss(scores, torch.randn_like(scores), reduction="none").mean((1, 2))
    return (each * torch.rand(len(scores))).mean()


def window(loss, *factors, **options):
    """A microbatch for each factor. None leaves the loss as it is."""

    def step(model, _):
        for factor in factors:
            tokens, labels = batch(**options)
            total = loss(model(tokens), labels)
            (total if factor is None else total * factor).backward()

    return step


def by_rows(model, _):
    for rows in (3, 5):
        window(entropy, rows / 8, rows=rows, uneven=True)(model, 0)


def running_total(model, _):
    total = 0
    for tokens, labels in (batch() for _ in range(3)):
        total = total + entropy(model(tokens), labels) / 3
        total.backward(retain_graph=True)


def twice(rows, loss=entropy):
    def step(model, _):
        tokens, labels = rows()
        for _ in range(2):
            model.zero_grad()
            loss(model(tokens), labels).backward()

    return step


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(30, 8), nn.Dropout(0.1), nn.Tanh(), nn.Linear(8, 30))


def audited(folder, one_step, *, clip=lambda params: None, cleared=slice(None), steps=3):
    model = new_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with check.recording(folder, audit=True):
        for index in range(steps):
            one_step(model, index)
            clip([*model.parameters()])
            optimizer.step()
            model[cleared].zero_grad()
    return check.audit_recording(folder)


FIXED = torch.arange(64).view(2, 4, 8) % 30
# Then the weight of the first microbatch in the first term.
RIGHT = {
    "a coefficient that equals the accumulation": (window(lambda s, y: 2 * entropy(s, y) + square(s) / 9, 0.5, 0.5), 2),
    "or one over it": (window(lambda s, y: 0.25 * entropy(s, y) + 3 * square(s), *[0.25] * 4), 0.25),
    "each term divided": (window(lambda s, y: 2 * entropy(s, y) / 2 + square(s) / 2, None, None), 2),
    "focal": (window(focal, 0.5, 0.5), 1),
    "weighed by noise": (window(by_noise, 0.5, 0.5), 1),
    "SAM": (twice(batch), 1),
    "SAM, by hand": (twice(batch, lambda scores, _: scores.square().mean()), 1),
}
# Then the cause and words.
WRONG = {
    "a half cancels it": (window(lambda s, y: entropy(s, y) + 0.5 * square(s), None, None), "factor", "2.000"),
    "a regulariser's does": (window(lambda s, y: entropy(s, y) + s.square().mean() / 4, *[1] * 4), "factor", "4.000"),
    "divided twice": (window(lambda s, y: entropy(s, y) + 0.1 * square(s), 0.25, 0.25), "factor", "0.5000"),
    "each term divided twice": (window(lambda s, y: entropy(s, y) / 3 + square(s) / 7, *[1 / 3] * 3), "factor", "1 ÷"),
    "focal": (window(focal, 1, 1), "factor", "2.000"),
    "weighed by noise": (window(by_noise, 1, 1), "factor", "2.000"),
    "a scale that equals the tokens": (window(entropy, 64, 64, rows=4, length=16), "factor", "a loss scale (128)"),
    "from the second step": (lambda m, index: window(entropy, *[1 if index else 0.5] * 2)(m, 0), "factor", "2.000"),
    "the last is undivided": (window(entropy, 1 / 3, 1 / 3, 1), "weighting", "1.000 to 3.000"),
    "a running total": (running_total, "weighting", "1.000 to 3.000"),
    "means weighed by rows": (by_rows, "weighting", "mean of means"),
    "lost, on labels that never change": (twice(lambda: (batch()[0], FIXED[1])), "weighting", "zero weight"),
}


@pytest.mark.parametrize("name", RIGHT)
def test_no_false_alarm(name, tmp_path):
    verdict = audited(tmp_path, RIGHT[name][0])
    assert verdict.same, verdict
    assert verdict.as_dict()["weights"][0]["weight"] == pytest.approx(RIGHT[name][1], rel=1e-4)


@pytest.mark.parametrize("name", WRONG)
def test_no_false_pass(name, tmp_path):
    step, cause, words = WRONG[name]
    verdict = audited(tmp_path, step)
    assert (verdict.cause, words in verdict.explanation) == (cause, True), verdict


@pytest.mark.parametrize(("factor", "cause"), [(0.5, None), (1, "factor")])
def test_the_limit_of_a_clip_by_hand_is_no_factor(factor, cause, tmp_path):
    def clip(params):
        norm = nn.utils.get_total_norm([param.grad for param in params])
        for param in params:
            param.grad = param.grad / norm * 0.5

    assert audited(tmp_path, window(entropy, factor, factor), clip=clip).cause == cause


def test_a_penalty_does_not_stand_in_for_a_loss_that_was_not_heard(tmp_path):
    def step(model, _):
        (model(batch()[0]).norm() + model[3].weight.square().mean()).backward()

    with pytest.raises(check.CheckError, match="starts from no loss"):
        audited(tmp_path, step)


def test_gradients_left_over_in_some_parameters(tmp_path):
    verdict = audited(tmp_path, window(entropy, 1), cleared=slice(1, None))
    assert (verdict.cause, "of '0.weight' is" in verdict.explanation) == ("leftover gradients", True), verdict


def test_signs_that_stay_are_not_left_over(tmp_path):
    def step(model, _):
        entropy(model(FIXED[0]), FIXED[1]).backward()

    with pytest.raises(check.CheckError, match="no weighted sum"):
        audited(tmp_path, step, clip=lambda params: [param.grad.sign_().mul_(1e-3) for param in params])


def test_one_step_cannot_show_leftovers(tmp_path):
    assert "Not checked: leftover gradients" in str(audited(tmp_path, window(entropy, 1), steps=1))


def test_an_optimizer_may_run_its_closure_again(tmp_path):
    model = new_model().eval()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2)

    def closure():
        optimizer.zero_grad()
        (loss := entropy(model(FIXED[0]), FIXED[1])).backward()
        return loss

    with check.recording(tmp_path, audit=True):
        for _ in range(3):
            optimizer.step(closure)
    assert [row["weight"] for row in check.audit_recording(tmp_path).as_dict()["weights"]] == pytest.approx([1] * 3)


def test_the_line_is_kept_without_its_strings_and_comment(tmp_path):
    def step(model, _):
        rows = {"x": batch()[0], "y": FIXED[1].flatten()}
        functional.nll_loss(model(rows["x"]).flatten(0, 1), rows["y"], reduction="mean" or "s3cret").backward()  # noqa: SIM222

    line = audited(tmp_path, step).as_dict()["line"]
    assert line.endswith('rows["y"], reduction="mean" or "...").backward()')
