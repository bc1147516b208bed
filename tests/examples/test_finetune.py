"""examples/finetune.py on real ranks."""

import functools
import math
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from finetuning import EXAMPLES, OPTIONS, TEXTS, command, finetune, make_model, steps
from safetensors.torch import load_file

from harness.ranks import run

LLAMA = {"num_key_value_heads": 2, "intermediate_size": 24, "head_dim": 4}
MODELS = {
    "gpt2": {},
    "llama": LLAMA | {"tie_word_embeddings": False},
    "qwen3": LLAMA | {"tie_word_embeddings": True},
    "gpt_neox": {"intermediate_size": 24},
}
ON_TWO = [("gpt2", layout) for layout in ("ddp", "fsdp", "tp", "pp")]
ON_TWO += [(model, layout) for model in ("llama", "qwen3") for layout in ("tp", "pp")] + [("gpt_neox", "fsdp")]
HALVES = [("bf16", "fsdp"), ("bf16", "tp"), ("fp16", "ddp"), ("fp16", "pp")]
RESUMED = [("fp32", "tp"), ("bf16", "fsdp"), ("fp16", "pp")]
# name: (options, part of the message)
REFUSED = {
    "missing data": ({"data": "{home}/missing.txt"}, "No such file or directory: '{home}/missing.txt'"),
    "empty data": ({"data": "{home}/empty.txt"}, "empty.txt is empty"),
    "malformed data": ({"data": "{home}/cut.jsonl"}, "cut.jsonl, line 2 is not valid JSON"),
    "data on one rank only": ({"data": "{home}/rank{rank}.txt"}, "No such file or directory: '{home}/rank1.txt'"),
    "tp of another model": ({"model": "gpt_neox", "layout": "tp"}, "this one is gpt_neox. Use ddp"),
    "pp of another model": ({"model": "gpt_neox", "layout": "pp"}, "this one is gpt_neox. Use ddp"),
    "long rows": ({"length": 33}, "32 positions. Lower --length"),
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("finetune")
    for kind, options in MODELS.items():
        make_model(home / kind, kind, **options)
    files = {"rows.txt": "\n\n".join(TEXTS), "rank0.txt": "w1 w2", "empty.txt": " \n"}
    for name, text in (files | {"cut.jsonl": '{"text": "w1 w2"}\n{"text": "w3'}).items():
        (home / name).write_text(text)
    return home


def weights(folder):
    return load_file(folder / "model.safetensors")


@functools.cache
def plain_training(home, kind):
    """Plain torch on whole batches in float64, a row at a time and so without padding."""
    import _data
    import transformers

    rows = _data.tokenize(TEXTS, transformers.AutoTokenizer.from_pretrained(home / kind), OPTIONS["length"])
    model = transformers.AutoModelForCausalLM.from_pretrained(home / kind, dtype=torch.float64)
    optimizer, numbers = torch.optim.AdamW(model.parameters(), lr=OPTIONS["lr"]), []
    for index in range(OPTIONS["steps"]):
        batch = [torch.tensor(row) for row in _data.batch(rows, index, OPTIONS["batch"], seed=0)]
        logits = torch.cat([model(row[None, :-1]).logits[0] for row in batch])
        loss = torch.nn.functional.cross_entropy(logits, torch.cat([row[1:] for row in batch]))
        optimizer.zero_grad()
        loss.backward()
        numbers.append((loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), OPTIONS["clip"]).item()))
        optimizer.step()
    return numbers, model.state_dict()


def assert_as_plain_training(home, out, kind="gpt2"):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    numbers, expected = plain_training(home, kind)
    assert [(step["loss"], step["grad_norm"]) for step in steps(home / out)] == [
        pytest.approx(pair, rel=1e-5) for pair in numbers
    ]
    start, saved = (AutoModelForCausalLM.from_pretrained(home / folder).state_dict() for folder in (kind, out))
    for name, weight in saved.items():
        # A key's bias has no true gradient, and Adam blows its rounding noise up.
        if not name.endswith(("c_attn.bias", "query_key_value.bias")):
            assert (weight - expected[name]).norm() <= 1e-3 * (expected[name] - start[name]).norm(), name
    assert AutoTokenizer.from_pretrained(home / out)("w3 w1")["input_ids"] == [3, 1]


def assert_same_run(first, second):
    no_times = {"seconds": 0, "waited": 0}
    assert [step | no_times for step in steps(first)] == [step | no_times for step in steps(second)]
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)


def _succeed(home, out, **options):
    assert finetune(home, out, **options) is None


def _die_while_saving_step_two(home):
    fsync = os.fsync

    def cut_and_die(descriptor):
        if (home / "killed" / "checkpoint-1").exists():
            os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)
        fsync(descriptor)

    os.fsync = cut_and_die
    finetune(home, "killed", save_every=1)


def _on_two_ranks(home):
    places = {"home": home, "rank": dist.get_rank()}
    messages = {
        name: finetune(home, "refused", **{key: str(value).format(**places) for key, value in options.items()})
        for name, (options, _) in REFUSED.items()
    }
    for model, layout in ON_TWO:
        _succeed(home, f"{model}-{layout}", model=model, layout=layout, no_dropout=True)
    for precision, layout in HALVES:
        _succeed(home, f"{precision}-{layout}", precision=precision, layout=layout, no_dropout=True)
    for precision, layout in RESUMED:
        options = {"precision": precision, "layout": layout, "resume": True}
        _succeed(home, f"unbroken-{layout}", steps=4, **options)
        for stop in (2, 4):
            _succeed(home, f"resumed-{layout}", steps=stop, save_every=2, **options)
    for stop, layout in enumerate(("pp", "tp", "fsdp"), 1):
        options = {"no_dropout": True, "save_every": 1, "resume": True, "tensorboard": home / "board"}
        _succeed(home, "moved", steps=stop, layout=layout, **options)
    _succeed(home, "revived", save_every=1, resume=True)
    _succeed(home, "unbroken")
    return messages


@pytest.fixture(scope="module")
def two_ranks(home):
    assert run(2, _die_while_saving_step_two, home, killed=(0, 1), frameworks=True) == [None, None]
    shutil.copytree(home / "killed", home / "revived")
    return run(2, _on_two_ranks, home, frameworks=True, timeout=300)


@pytest.mark.usefixtures("two_ranks")
@pytest.mark.parametrize(("model", "layout"), ON_TWO)
def test_a_layout_trains_as_one_process(home, model, layout):
    assert_as_plain_training(home, f"{model}-{layout}", model)


def _on_four_ranks(home):
    _succeed(home, "hsdp", layout="hsdp", no_dropout=True)
    _succeed(home, "four-stages", layout="pp", no_dropout=True)
    _succeed(home, "few-rows", layout="fsdp", batch=1, steps=1)
    return finetune(home, "refused", model="llama", layout="tp")


@pytest.mark.slow
def test_four_ranks(home):
    for message in run(4, _on_four_ranks, home, frameworks=True):
        assert "cannot split num_key_value_heads=2 evenly over 4 ranks" in message
    assert_as_plain_training(home, "hsdp")
    assert_as_plain_training(home, "four-stages")
    assert steps(home / "few-rows")[0]["applied"]


def test_without_torchrun(home):
    _succeed(home, "alone", no_dropout=True, microbatch=2)
    assert_as_plain_training(home, "alone")
    assert {step["microbatch"] for step in steps(home / "alone")} == {2}


def test_the_padding_saved_is_printed(home, capsys):
    (home / "uneven.txt").write_text("\n\n".join([" ".join(["w1"] * 30), *["w2 w3"] * 6]))
    _succeed(home, "uneven", data=home / "uneven.txt", length=32, steps=1)
    assert "Computed 78 of the padded batches' 210 tokens: 79% of the padding was saved." in capsys.readouterr().out


@pytest.mark.usefixtures("two_ranks")
@pytest.mark.parametrize(("precision", "layout"), HALVES)
def test_half_precision_follows_fp32(home, precision, layout):
    dtype, out = {"bf16": torch.bfloat16, "fp16": torch.float16}[precision], home / f"{precision}-{layout}"
    for half, full in zip(steps(out), steps(home / "gpt2-ddp"), strict=True):
        assert half["applied"]
        assert half["loss_scale"] == (2**16 if precision == "fp16" else 1)
        for name in ("loss", "grad_norm"):
            assert half[name] == pytest.approx(full[name], rel=4 * torch.finfo(dtype).eps)
    start, saved, full = weights(home / "gpt2"), weights(out), weights(home / "gpt2-ddp")
    assert {weight.dtype for weight in saved.values()} == {dtype}
    change, wanted = (torch.cat([(w[name] - start[name]).flatten() for name in start]) for w in (saved, full))
    assert torch.cosine_similarity(change, wanted, dim=0) > 0.9


@pytest.mark.usefixtures("two_ranks")
@pytest.mark.parametrize("layout", [layout for _, layout in RESUMED])
def test_a_resumed_run_with_dropout_equals_an_unbroken_one(home, layout):
    assert_same_run(home / f"resumed-{layout}", home / f"unbroken-{layout}")
    assert [path.name for path in (home / f"resumed-{layout}").iterdir() if path.is_dir()] == ["checkpoint-4"]


@pytest.mark.usefixtures("two_ranks")
def test_a_run_resumes_under_other_layouts(home):
    assert_as_plain_training(home, "moved")


@pytest.mark.usefixtures("two_ranks")
def test_tensorboard_has_every_report(home):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events, reports = EventAccumulator(str(home / "board")).Reload(), steps(home / "moved")
    assert set(events.Tags()["scalars"]) == reports[0].keys() - {"step"}
    for name in events.Tags()["scalars"]:
        logged = {event.step: event.value for event in events.Scalars(name)}
        assert logged == pytest.approx({report["step"]: report[name] for report in reports})


@pytest.mark.usefixtures("two_ranks")
def test_a_run_survives_being_killed_while_it_saves(home):
    assert sorted(path.name for path in (home / "killed").iterdir() if path.is_dir()) == ["checkpoint-1", "partial"]
    assert len(steps(home / "killed")) == 2
    assert_same_run(home / "revived", home / "unbroken")


@pytest.mark.parametrize("name", REFUSED)
def test_every_rank_explains_bad_input(home, two_ranks, name):
    for messages in two_ranks:
        assert REFUSED[name][1].format(home=home) in messages[name]
    assert not (home / "refused").exists()


def test_nothing_is_overwritten(home):
    def files():
        return {path: path.read_bytes() for path in home.rglob("*") if path.is_file()}

    _succeed(home, "kept", steps=2, save_every=2)
    _succeed(home, "finished", steps=1)
    shutil.copytree(home / "kept", home / "damaged")
    for path in (home / "damaged").glob("checkpoint-2/*.distcp"):
        path.write_bytes(path.read_bytes()[:100])
    before = files()
    assert "has a run already. Pass --resume" in finetune(home, "kept")
    assert "began with --lr 0.001, not 0.5" in finetune(home, "kept", resume=True, lr=0.5)
    assert "began with --data sha256" in finetune(home, "kept", resume=True, data=home / "rank0.txt")
    assert "at step 2 already" in finetune(home, "kept", resume=True, steps=1)
    assert "finished model but no checkpoint" in finetune(home, "finished", resume=True)
    assert "Cannot read" in finetune(home, "damaged", resume=True)
    assert "files that are not from a run" in finetune(home, "llama", resume=True)
    assert "Not a directory" in finetune(home, "rows.txt")
    assert files() == before


@pytest.mark.parametrize(("name", "value"), [("clip", -1), ("clip", math.nan), ("microbatch", 0), ("batch", "x")])
def test_a_bad_number_is_named(home, name, value):
    assert f"argument --{name}" in finetune(home, "refused", **{name: value})


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="The cap on the CPU needs Linux.")
def test_torchrun_recovers_from_a_real_shortage_of_memory(home):
    import finetune_compare

    # A wide vocabulary makes the logits the largest thing in memory, as in a real model.
    make_model(home / "wide", "gpt2", vocab_size=30_000)
    options = {"model": "wide", "batch": 64, "steps": 2, "no_dropout": True}
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", EXAMPLES / "finetune.py"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    arguments = [*launch, *command(home, "capped", memory_cap=120, **options)]
    with subprocess.Popen(arguments, env=environment, stderr=subprocess.PIPE, text=True) as job:
        try:
            _, errors = job.communicate(timeout=240)
        finally:
            job.terminate()  # Unlike a kill, this lets torchrun end its ranks.
    assert job.returncode == 0, errors
    assert "Out of memory on rank 1" in errors
    assert [step["retries"] > 0 for step in steps(home / "capped")] == [False, True]
    _succeed(home, "uncapped", **options)
    finetune_compare.main([str(home / "capped"), str(home / "uncapped")])


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ('{"step": 1, "loss": 2.0002, "grad_norm": 3}', r"differ .* at steps \[1\]"),
        ('{"step": 1, "loss": 2, "grad_norm": NaN}', r"differ .* at steps \[1\]"),
        ("", "1 and 0 steps"),
    ],
)
def test_the_comparison_fails_on_runs_that_differ(tmp_path, second, message):
    import finetune_compare

    for name, text in {"a": '{"step": 1, "loss": 2, "grad_norm": 3}', "b": second}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "steps.jsonl").write_text(text)
    with pytest.raises(SystemExit, match=message):
        finetune_compare.main([str(tmp_path / "a"), str(tmp_path / "b")])
