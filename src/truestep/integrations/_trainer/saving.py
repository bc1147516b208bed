"""A Step's state as files in a Trainer's checkpoint: JSON, and safetensors for master weights."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from truestep._step.step import Step
from truestep.integrations._trainer.weighing import Weighing

_STATE, _MASTERS = "truestep.json", "truestep_masters.safetensors"
# Beside the policies: whether there are master weights, and what the loss was found to count.
_KEY, _VERSION = "trainer", 1


def save(step: Step, weighing: Weighing, folder: Path, *, writing: bool) -> None:
    """A collective. Masters are saved whole, so that they load under any sharding."""
    state = step._truestep_state.whole(writing=writing)
    if not writing:
        return
    if masters := state.pop("masters"):
        save_file(masters, folder / _MASTERS)
    else:
        (folder / _MASTERS).unlink(missing_ok=True)  # It would belong to an earlier checkpoint in this folder.
    own = {"version": _VERSION, "masters": bool(masters), "weighing": weighing.saved()}
    state["policies"] = json.dumps(json.loads(state["policies"]) | {_KEY: own})
    (folder / _STATE).write_text(json.dumps(state), encoding="utf-8")


def load(step: Step, folder: Path) -> Weighing | None:
    """A checkpoint of the stock Trainer has neither file, and leaves the Step as it is. A collective."""
    with step.layout._control.raise_on_all("resuming a Trainer"):
        masters, file = _read_masters(folder / _MASTERS), folder / _STATE
        if not file.exists():
            if masters is not None:
                step._truestep_state.resume({**step.state_dict(), "masters": masters})
            return None
        try:
            state = json.loads(file.read_bytes())
            own = json.loads(state["policies"]).get(_KEY)
            if own is not None and own["version"] > _VERSION:
                raise ValueError(f"It has version {own['version']}, and this truestep reads up to {_VERSION}.")
            weighing = own and Weighing.loaded(own["weighing"])
            is_lost = masters is None and (own["masters"] if own else _had_masters(step, folder))
            if not is_lost:
                step._truestep_state.resume({**state, "masters": masters or {}})
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise ValueError(
                f"Cannot resume from {file}: {error} Without that file, the policies and counters start afresh and "
                "the master weights still load."
            ) from error
        if is_lost:
            raise FileNotFoundError(
                f"{folder / _MASTERS} is missing, and the weights beside it are only rounded copies of those in it. "
                f"Restore it, or delete {_STATE} too to go on from the rounded weights."
            )
    return weighing


def _read_masters(file: Path) -> dict[str, torch.Tensor] | None:
    try:
        return load_file(file) if file.exists() else None
    except SafetensorError as error:
        raise ValueError(f"{file} is damaged: {error}. Resume from another checkpoint.") from error


def _had_masters(step: Step, folder: Path) -> bool:
    """The first release left no note of it. Without them, the optimizer's moments are as narrow as the weights."""
    if not any(masters.tensors for masters in step._plan.updater.masters):
        return False
    file = folder / "optimizer.pt"
    states: Any = torch.load(file, "cpu", weights_only=True, mmap=True)["state"] if file.exists() else {}
    moments = (value for state in states.values() for value in state.values() if isinstance(value, torch.Tensor))
    return not any(value.itemsize == 2 for value in moments)
