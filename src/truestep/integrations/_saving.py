"""A Step's state as files in a Trainer's checkpoint: JSON, and safetensors for master weights."""

from __future__ import annotations

import json
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from truestep._step.step import Step
from truestep._torch import dtensor

_STATE, _MASTERS = "truestep.json", "truestep_masters.safetensors"


def save(step: Step, folder: Path, *, writing: bool) -> None:
    """A collective. Masters are saved whole, so that they load under any sharding."""
    state, masters = step.state_dict(), {}
    for name, master in state.pop("masters", {}).items():
        whole = dtensor.whole(master)
        if writing:
            masters[name] = whole.cpu().contiguous()
    if writing:
        (folder / _STATE).write_text(json.dumps(state), encoding="utf-8")
        if masters:
            save_file(masters, folder / _MASTERS)


def load(step: Step, folder: Path) -> None:
    """A checkpoint of the stock Trainer has neither file, and leaves the Step as it is."""
    if not (folder / _STATE).exists():
        return
    try:
        state = json.loads((folder / _STATE).read_bytes())
        masters = load_file(folder / _MASTERS) if (folder / _MASTERS).exists() else {}
        step.load_state_dict({**state, "masters": masters})
    except (SafetensorError, TypeError, ValueError) as error:
        raise ValueError(f"Cannot resume from {folder / _STATE}: {error} Delete it to resume without it.") from error
