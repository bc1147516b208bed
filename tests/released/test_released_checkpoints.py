"""Checkpoints that the first release saved go on to the weights and reports that it reached itself."""

import json
from pathlib import Path

import pytest
import torch.distributed.checkpoint as dcp
from released_runs import SAVED_AFTER, Sharded, batch, resume_sharded, with_trainer

from harness.ranks import run
from truestep import Mean, Sequences

HERE = Path(__file__).parent
WENT_ON = json.loads((HERE / "went_on.json").read_text())


def assert_same(end, released):
    assert end["weights"] == released["weights"]
    # A few roundings in float32. Masters that had been lost would be off by 1e-3.
    assert end["masters"] == {name: pytest.approx(values, rel=1e-6) for name, values in released["masters"].items()}
    assert end["reports"] == [pytest.approx(report, rel=1e-6) for report in released["reports"]]


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("kind", ["fsdp2", "fsdp1"])
def test_a_distributed_checkpoint_resumes(kind, ranks):
    for end in run(ranks, resume_sharded, kind, HERE / kind):
        assert_same(end, WENT_ON[kind])


def resume_in_tokens():
    """The saved size is one row, which as a number of tokens would part these two."""
    training, rows = Sharded("fsdp2", start=5.0, split=Sequences("rows")), batch(0)[:2]
    dcp.load(training.state(), checkpoint_id=HERE / "fsdp2")
    saved = training.step.state_dict()
    report = training.step(lambda each: Mean(training.model(each["rows"].sum(0)[None])["loss"], 2), {"rows": rows})
    assert (saved["counters"]["steps"], saved["microbatch"]["size"]) == (SAVED_AFTER, 1)
    assert report.microbatch == rows.numel()


def test_saved_rows_are_not_read_as_tokens():
    run(2, resume_in_tokens)


def test_a_trainer_checkpoint_resumes(tmp_path):
    pytest.importorskip("accelerate")
    pytest.importorskip("transformers")
    (end,) = run(1, with_trainer, tmp_path, HERE / "trainer" / "checkpoint-5", frameworks=True)
    assert_same(end, WENT_ON["trainer"])
