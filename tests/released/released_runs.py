"""Short training runs that are saved half-way, and the script that made the checkpoints beside this file.

They were made by the first release, commit 381abf3, on torch 2.13 and Transformers 5.27, and are never made again:
every later release must resume from them. To repeat it, with that commit checked out in RELEASE and in an empty folder:

    PYTHONPATH=RELEASE/src:RELEASE/tests python path/to/released_runs.py
"""

import json
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from truestep import Mean, Step, policies

ROWS, SAVED_AFTER, STEPS = 4, 5, 10
CLIPS = {
    "fsdp2": lambda: policies.AdaGC(warmup=2),
    "fsdp1": lambda: policies.ZClip(warmup=2, threshold=0.5, max_norm=100),
    "trainer": lambda: policies.AutoClip(),
}


class Net(nn.Module):
    """Has memory to train on one row. Its gradient is that row, so the sums are exact on any ranks and processor."""

    def __init__(self, start):
        super().__init__()
        self.first, self.second = (nn.Parameter(torch.full([size], start, dtype=torch.bfloat16)) for size in (7, 4))

    def forward(self, rows, labels=None):
        if len(rows) > 1 and torch.is_grad_enabled():
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return {"loss": (rows * torch.cat([self.first, self.second]).float()).sum() / len(rows)}


def batch(index):
    """Step 2 overflows before the save, and step 6 is a spike that only the saved history shows."""
    rows = (torch.arange(ROWS * 11.0).view(ROWS, 11) * (index + 3) % 13 + 1) / 16
    return rows * {2: torch.inf, 6: 64}.get(index, 1)


def options(kind):
    scale = policies.LossScale(256, interval=3)
    return {"clip": CLIPS[kind](), "skip": policies.Spikes(6), "loss_scale": scale, "grad_dtype": torch.float32}


def numbers(report):
    names = ["loss", "count", "grad_norm", "clipped_norm", "applied", "loss_scale", "microbatch", "retries"]
    return {name: getattr(report, name) for name in names}


class Sharded:
    def __init__(self, kind, start, **more):
        self.kind, self.net = kind, Net(start)
        if kind == "fsdp2":
            self.model = fully_shard(self.net, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        else:
            self.model = FullyShardedDataParallel(self.net, use_orig_params=True, device_id=torch.device("cpu"))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.003)
        self.step = Step(self.model, self.optimizer, **options(kind), **more)

    def take(self, indices):
        shares = [batch(index).chunk(dist.get_world_size())[dist.get_rank()] for index in indices]
        return [numbers(self.step(self.loss_fn, rows)) for rows in shares]

    def loss_fn(self, rows):
        return Mean(self.model(rows)["loss"] * len(rows), len(rows))

    def state(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "step": self.step}

    def go_on(self):
        reports = self.take(range(SAVED_AFTER, STEPS))
        weights = get_model_state_dict(self.model, options=StateDictOptions(full_state_dict=True))
        return {
            "reports": reports,
            "weights": as_lists(weights),
            "masters": as_lists(self.step.state_dict()["masters"]),
        }


def as_lists(tensors):
    return {name: getattr(each, "full_tensor", each.detach)().tolist() for name, each in tensors.items()}


def save_sharded(kind):
    training = Sharded(kind, start=1.0)
    training.take(range(SAVED_AFTER))
    dcp.save(training.state(), checkpoint_id=kind)
    return training.go_on()


def resume_sharded(kind, folder):
    training = Sharded(kind, start=5.0)
    state = training.state()
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(
        training.model, training.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    return training.go_on()


def with_trainer(output, checkpoint=None):
    """Trains to the end, from the start or from `checkpoint`."""
    import transformers
    from safetensors.torch import load_file

    from truestep.integrations.transformers import Trainer

    reports = []

    class Collect(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step > SAVED_AFTER:
                reports.append(numbers(trainer.last_report))

    arguments = transformers.TrainingArguments(
        str(output),
        use_cpu=True,
        disable_tqdm=True,
        max_steps=STEPS,
        save_steps=SAVED_AFTER,
        learning_rate=0.003,
        per_device_train_batch_size=ROWS,
        train_sampling_strategy="sequential",
    )
    rows = [{"rows": row, "labels": 0} for index in range(STEPS) for row in batch(index)]
    net = Net(start=1.0 if checkpoint is None else 5.0)
    # Not even two rows fit, so no trial can show that a cut is harmless.
    step_options = options("trainer") | {"check_cuts": False}
    trainer = Trainer(net, arguments, train_dataset=rows, callbacks=[Collect()], step_options=step_options)
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    masters = load_file(Path(output, f"checkpoint-{STEPS}", "truestep_masters.safetensors"))
    return {"reports": reports, "weights": as_lists(net.state_dict()), "masters": as_lists(masters)}


if __name__ == "__main__":
    import shutil

    from harness.ranks import run

    ends = {kind: run(2, save_sharded, kind)[0] for kind in ("fsdp2", "fsdp1")}
    ends["trainer"] = run(1, with_trainer, "trainer")[0]
    shutil.rmtree(f"trainer/checkpoint-{STEPS}")
    Path("went_on.json").write_text(json.dumps(ends, indent=1) + "\n")
