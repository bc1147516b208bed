"""Recordings of small loops: the format, bad recordings, and the verdict's forms."""

import functools
import json
import shutil
import sys
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from torch import nn

from truestep import check
from truestep._check.cli import main
from truestep._check.recorder import hooks

FIXTURE = Path(__file__).with_name("fixtures") / "format-1"


def model_of(rows=20, name="first"):
    """With no random numbers, so that it is the same under any torch."""
    model = nn.ModuleDict({name: nn.Linear(16, rows), "second": nn.Linear(rows, 1)})
    for number, param in enumerate(model.parameters()):
        param.data = (torch.arange(param.numel()) * 0.37 + number).sin().view_as(param) / 4
    return model


def train(out, model=None, scale=1.0, steps=2, make=lambda params: torch.optim.SGD(params, lr=0.01), between=None):
    model = model_of() if model is None else model
    optimizer = make(model.parameters())
    with check.recording(out, steps=steps):
        for index in range(steps):
            first, second = model.values()
            optimizer.zero_grad()
            (second(first((torch.arange(64.0) + index).cos().view(4, 16)).tanh()).square().mean() * scale).backward()
            optimizer.step()
            if between:
                between(model)
    return out


@pytest.fixture
def good(tmp_path):
    return train(tmp_path / "good")


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_a_committed_recording_still_matches_a_fresh_one(name, good, tmp_path):
    assert check.compare(FIXTURE.with_name(name), good)
    assert check.compare(good, FIXTURE.with_name(name))
    assert check.compare(FIXTURE.with_name(name), train(tmp_path / "double", scale=2)).factor == pytest.approx(2)


def clipping(params):
    def clip(optimizer, *_):
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.01)

    optimizer = torch.optim.SGD(params, lr=0.01)
    optimizer.register_step_pre_hook(clip)
    return optimizer


def test_only_format_2_holds_the_gradient_before_the_clip(tmp_path):
    old, new = (FIXTURE.with_name(f"format-{version}-clipped") for version in (1, 2))
    double = train(tmp_path / "double", scale=2, make=clipping)
    assert check.compare(new, double).factor == pytest.approx(2)
    for pair in [(old, old), (old, double), (new, old)]:
        with pytest.raises(check.CheckError, match=r"could hide any factor.*format 1"):
            check.compare(*pair)
    assert check.compare(old, FIXTURE).cause == "clip"


def test_separate_recordings_say_that_rows_were_not_compared(good):
    assert "Rows were not compared" in str(check.compare(FIXTURE.with_name("format-2"), good))
    assert "Rows were not compared" not in str(check.compare(good, good))


def test_a_recording_is_json_and_numbers(good):
    with zipfile.ZipFile(good / "rank-0.zip") as file:
        assert {Path(name).suffix for name in file.namelist()} == {".json", ".f64"}
        assert json.loads(file.read("header.json"))["version"] == 2


def test_the_checksums_of_equal_rows_differ_between_recordings(good, tmp_path):
    def checksums(folder):
        with zipfile.ZipFile(folder / "rank-0.zip") as file:
            return {each for row in json.loads(file.read("1.json"))["seen"]["rows"] for each in row}

    ours, theirs = checksums(good), checksums(train(tmp_path / "again"))
    assert len(ours) == len(theirs) == 4
    assert ours.isdisjoint(theirs)


def test_the_values_in_an_old_recordings_command_are_not_shown(tmp_path):
    old = Path(shutil.copytree(FIXTURE, tmp_path / "old"))
    replacing(b'"command": ""', b'"command": "TOKEN=s3cret python t.py s3cret"')(old / "rank-0.zip")
    assert check.compare(old, old).as_dict()["reference"]["command"] == "python t.py"


def rewrite(path, change):
    with zipfile.ZipFile(path) as file:
        members = {name: file.read(name) for name in file.namelist()}
    with zipfile.ZipFile(path, "w") as file:
        for name, content in members.items():
            file.writestr(name, change(name, content))


def replacing(old, new):
    return lambda path: rewrite(path, lambda name, content: content.replace(old, new) if "json" in name else content)


DAMAGE = {
    "empty": (lambda path: path.write_bytes(b""), "cut off"),
    "a checkpoint": (lambda path: torch.save({"weight": torch.ones(2)}, path), "not a truestep recording"),
    "another format": (replacing(b"truestep recording", b"something else"), "not a truestep recording"),
    "a later version": (replacing(b'"version": 2', b'"version": 3'), "format 3, and this truestep reads formats 1"),
    "a field gone": (replacing(b'"shape"', b'"other"'), "damaged"),
    "no step": (replacing(b'"seen": {"', b'"seen": {}, "other": {"'), "holds no step"),
    "values short": (lambda path: rewrite(path, lambda name, data: data[:-8] if "f64" in name else data), "damaged"),
    "a rank missing": (replacing(b'"world": 1', b'"world": 2'), "rank 1 is missing"),
    "two runs": (lambda path: shutil.copy(path, path.with_name("rank-1.zip")), "several recordings"),
    "no files": (Path.unlink, "not a truestep recording"),
    "no folder": (lambda path: shutil.rmtree(path.parent), "no recording at"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_bad_recording_is_status_2(good, name, capsys):
    damage, words = DAMAGE[name]
    damage(good / "rank-0.zip")
    assert main(["compare", str(FIXTURE), str(good)]) == 2
    out, err = capsys.readouterr()
    assert (out, words in err, "Traceback" in err) == ("", True, False), err


def test_no_cut_or_flipped_byte_gives_a_wrong_verdict(good):
    path = good / "rank-0.zip"
    content = path.read_bytes()
    for at in range(0, len(content), 397):
        path.write_bytes(content[:at])
        with pytest.raises(check.CheckError, match="cut off"):
            check.compare(FIXTURE, good)
    for at in [*range(0, len(content), 811), *range(len(content) - 400, len(content), 7)]:
        path.write_bytes(content[:at] + bytes([content[at] ^ 0x55]) + content[at + 1 :])
        try:
            verdict = check.compare(FIXTURE, good)
        except check.CheckError:
            continue
        assert verdict.same
        assert verdict.as_dict()["steps"] == 2


def test_different_parameters_are_listed(good, tmp_path):
    with pytest.raises(
        check.CheckError, match=r"(?s)reference: 'first.weight' \[20, 16\].*candidate: 'first.weight' \[21"
    ):
        check.compare(good, train(tmp_path / "wider", model_of(21)))


def test_renamed_parameters_are_matched_by_their_weights(good, tmp_path):
    assert check.compare(good, train(tmp_path / "renamed", model_of(name="other")))


def test_the_shorter_recording_sets_the_steps(good, tmp_path):
    assert check.compare(good, train(tmp_path / "longer", steps=4)).as_dict()["steps"] == 2


def test_nothing_to_measure_against_is_no_verdict(good, tmp_path):
    with pytest.raises(check.CheckError, match="reference itself has non-finite"):
        check.compare(train(tmp_path / "nan", scale=torch.nan), good)
    with pytest.raises(check.CheckError, match="nothing to compare"):
        check.compare(*[train(tmp_path / "zero", scale=0)] * 2)
    with pytest.raises(check.CheckError, match="No optimizer stepped"), check.recording(tmp_path / "idle"):
        pass


def test_tolerance_can_be_set(good, tmp_path):
    near = train(tmp_path / "near", scale=1.001)
    assert check.compare(good, near)
    assert check.compare(good, near, tolerance=1e-4).cause == "factor"


def test_noise_in_a_gradient_that_should_be_zero(tmp_path):
    def with_bias(gradient, params):
        bias = torch.zeros(1, requires_grad=True)
        optimizer = torch.optim.SGD([*params, bias], lr=0.01)
        optimizer.register_step_pre_hook(lambda *_: setattr(bias, "grad", torch.tensor([gradient])))
        return optimizer

    zero, noise, wrong = (train(tmp_path / str(g), make=functools.partial(with_bias, g)) for g in (0.0, 1e-9, 1e-3))
    assert check.compare(zero, noise)
    assert not check.compare(zero, wrong)


@pytest.mark.parametrize(
    ("kind", "name", "ours", "theirs"),
    [("SGD", "momentum", 0.9, 0.9001), ("Adam", "betas", (0.9, 0.999), (0.9, 0.95)), ("Adam", "eps", 1e-8, 1e-9)],
)
def test_settings_that_take_long_to_show(tmp_path, kind, name, ours, theirs):
    def trained(label, value):
        return train(tmp_path / label, make=functools.partial(getattr(torch.optim, kind), lr=1e-3, **{name: value}))

    reference = trained("reference", ours)
    verdict = check.compare(reference, trained("other", theirs))
    assert (verdict.step, verdict.cause, f"{name} is" in verdict.explanation) == (1, "update", True), verdict
    assert check.compare(reference, trained("rounded", torch.tensor(ours).tolist()))


@pytest.mark.parametrize(
    ("kind", "kernels", "dtype"),
    [(nn.Linear, {"matmul"}, "tf32"), (nn.GRU, {"rnn"}, "tf32"), (nn.Linear, {"conv", "rnn"}, "float32")],
)
def test_tf32_is_seen_where_hooks_are_not(tmp_path, monkeypatch, kind, kernels, dtype):
    monkeypatch.setattr(hooks, "uses_tf32", lambda device: kernels)
    model = kind(3, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with check.recording(tmp_path):
        model.forward(torch.ones(2, 3))[0].sum().backward()  # Around the hooks, like compiled code.
        optimizer.step()
    assert check.compare(tmp_path, tmp_path).as_dict()["dtype"] == dtype


def test_tf32_is_read_from_the_backends(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "tf32")
    assert "rnn" in hooks.uses_tf32(torch.device("cuda"))
    assert not hooks.uses_tf32(torch.device("cpu"))


def test_weights_changed_between_steps(good, tmp_path):
    clamped = train(tmp_path / "clamped", between=lambda model: model.first.weight.data.clamp_(-0.1, 0.1))
    verdict = check.compare(good, clamped)
    assert (verdict.step, verdict.cause) == (2, "weights")


def test_the_gradient_is_read_after_the_optimizers_own_hooks(good, tmp_path):
    def halve(optimizer, *_):
        for param in optimizer.param_groups[0]["params"]:
            param.grad /= 2

    def with_hook(params):
        optimizer = torch.optim.SGD(params, lr=0.01)
        optimizer.register_step_pre_hook(halve)
        return optimizer

    assert check.compare(good, train(tmp_path / "hooked", scale=2, make=with_hook))


def test_an_optimizer_for_each_parameter(good, tmp_path):
    def step_and_clear(optimizer, _):
        optimizer.step()
        optimizer.zero_grad()

    class InBackward:
        def __init__(self, params):
            for param in params:
                optimizer = torch.optim.SGD([param], lr=0.01)
                param.register_post_accumulate_grad_hook(functools.partial(step_and_clear, optimizer))

        step = zero_grad = staticmethod(lambda: None)

    assert check.compare(good, train(tmp_path / "in backward", make=InBackward))


def test_sparse_complex_and_loose_parameters(tmp_path):
    for name, scale in (("one", 1), ("three", 3)):
        torch.manual_seed(0)
        table, loose = nn.Embedding(9, 4, sparse=True), torch.randn(4, dtype=torch.complex64, requires_grad=True)
        optimizer = torch.optim.SGD([*table.parameters(), loose], lr=0.1)
        with check.recording(tmp_path / name):
            (scale * (table(torch.tensor([1, 1, 5])) * loose).abs().sum()).backward()
            optimizer.step()
    verdict = check.compare(tmp_path / "one", tmp_path / "three")
    assert (verdict.cause, verdict.factor, verdict.as_dict()["parameters"]) == ("factor", pytest.approx(3), 2)


def test_recording_changes_nothing_and_leaves_nothing_behind(tmp_path):
    from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

    model, entering = model_of(), torch.autocast.__enter__
    unwatched = model_of()
    lots = torch.get_rng_state()
    train(tmp_path / "watched", model, steps=1)
    assert torch.equal(torch.get_rng_state(), lots)
    unwatched.second(unwatched.first(torch.arange(64.0).cos().view(4, 16)).tanh()).square().mean().backward()
    torch.optim.SGD(unwatched.parameters(), lr=0.01).step()
    assert all(map(torch.equal, model.parameters(), unwatched.parameters()))
    assert not any(
        [_global_optimizer_pre_hooks, _global_optimizer_post_hooks, nn.modules.module._has_any_global_hook()]
    )
    assert torch.autocast.__enter__ is entering


def test_json_and_plot_keep_names_as_text(tmp_path, capsys):
    name = "$\\frac{a$ <b>&\x1b[31m\nx 名"
    runs = [str(train(tmp_path / str(scale), model_of(name=name), scale)) for scale in (1, 0.75)]
    assert main(["compare", *runs, "--json", str(tmp_path / "v.json"), "--plot", str(tmp_path / "v.svg")]) == 1
    shown, out = "$\\frac{a$ <b>&\\x1b[31m\\nx 名.weight", capsys.readouterr().out
    assert (shown in out, "\x1b" in out, "0.7500" in out) == (True, False, True)
    written = json.loads((tmp_path / "v.json").read_text())
    assert (written["same"], written["step"], written["cause"]) == (False, 1, "factor")
    assert f"{name}.weight" in {row["parameter"] for row in written["differences"]}
    assert shown in {each.text for each in ElementTree.parse(tmp_path / "v.svg").iter()}


def test_json_on_standard_output_is_strict(good, tmp_path, capsys):
    assert main(["compare", str(good), str(train(tmp_path / "nan", scale=torch.nan)), "--json", "-"]) == 1
    assert json.loads(capsys.readouterr().out, parse_constant=pytest.fail)["cause"] == "non-finite"


def test_plot_says_what_to_install(good, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main(["compare", str(good), str(good), "--plot", str(tmp_path / "v.png")]) == 2
    assert "pip install 'truestep[plot]'" in capsys.readouterr().err


def test_recording_overwrites_nothing(good):
    content = (good / "rank-0.zip").read_bytes()
    with pytest.raises(check.CheckError, match="not empty"):
        train(good, scale=2)
    assert (good / "rank-0.zip").read_bytes() == content
