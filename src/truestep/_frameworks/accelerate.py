"""Accelerate: a Step's state in `save_state` and `load_state`, and the last batches of its loaders."""

from __future__ import annotations

import functools
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torch.utils.data import BatchSampler

from truestep._compat import extended_names, patch
from truestep._compat.extending import extend
from truestep._frameworks import checkpoints, repeats
from truestep._frameworks.repeats import Share
from truestep._precision import loaded_moments

# The master weights are its tensors, and all else is JSON in its header.
_FILE = f"{checkpoints.KEY}.safetensors"


def _save_state(save: Callable[..., Any], accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    """Under DDP a script may call this on its main process alone."""
    on_each_node = accelerator.project_configuration.save_on_each_node
    writing = accelerator.is_local_main_process if on_each_node else accelerator.is_main_process
    # Of a Step that the user has registered, Accelerate would save the main process's shards only.
    objects, registered = list(accelerator._custom_objects), []
    for at, each in enumerate(objects):
        if (step := getattr(each, "_truestep_state", None)) is not None:
            objects[at] = SimpleNamespace(state_dict=functools.partial(step.whole, writing=writing, together=False))
            registered.append(step)
    with patch(accelerator, _custom_objects=objects):
        folder = save(accelerator, *args, **kwargs)
    others = [
        SimpleNamespace() if checkpoints.steps_of(optimizer).latest in registered else optimizer
        for optimizer in _optimizers(accelerator)
    ]
    saved = checkpoints.save(others, writing=writing, together=False)
    if writing:
        _write(Path(folder, _FILE), saved)
    return folder


def _load_state(load: Callable[..., Any], accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    optimizers, found = _optimizers(accelerator), []
    sharded = optimizers if accelerator.distributed_type.value == "FSDP" else []
    with (
        accelerator.register_load_state_pre_hook(lambda _, folder: found.append(_read(Path(folder, _FILE)))),
        loaded_moments.with_room(checkpoints.without_steps(sharded)),
    ):
        result = load(accelerator, *args, **kwargs)
    checkpoints.load(optimizers, found[0])
    return result


def _optimizers(accelerator: Any) -> list[Any]:
    """Without their wrappers. DeepSpeed's engine saves its own."""
    return [] if accelerator.distributed_type.value == "DEEPSPEED" else list(map(unwrapped, accelerator._optimizers))


def unwrapped(optimizer: Any) -> Any:
    while isinstance(optimizer, sys.modules["accelerate.optimizer"].AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


def _write(file: Path, saved: dict[str, Any] | None) -> None:
    from safetensors.torch import save_file

    if saved is None:
        file.unlink(missing_ok=True)  # It would belong to an earlier checkpoint in this folder.
        return
    states = saved["states"]
    masters = {f"{at}/{name}": master for at, state in states.items() for name, master in state["masters"].items()}
    text = json.dumps(saved | {"states": {at: {**state, "masters": {}} for at, state in states.items()}})
    # The file that is there may still be mapped into memory, by a rank that has loaded it.
    save_file(masters, unfinished := file.with_suffix(".part"), {checkpoints.KEY: text})
    unfinished.replace(file)


def _read(file: Path) -> Any:
    from safetensors import SafetensorError, safe_open

    if not file.exists():
        return None
    try:
        with safe_open(file, "pt") as opened:
            saved = json.loads(opened.metadata()[checkpoints.KEY])
            checkpoints.require_known(saved)
            for key in opened.keys():  # noqa: SIM118 (it is no dict)
                at, _, name = key.partition("/")
                saved["states"][at]["masters"][name] = opened.get_tensor(key)
    except (LookupError, SafetensorError, TypeError, json.JSONDecodeError) as error:
        raise ValueError(f"{file} is damaged: {error!r}. Resume from another checkpoint.") from error
    return saved


class _Loop(repeats.Loop):
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    @classmethod
    def run(cls, iterate: Callable[[Any], Iterator[Any]], loader: Any) -> Iterator[Any]:
        loop = cls(loader)
        repeats.loops[loop] = loop
        try:
            for loop.batch in iterate(loader):
                yield loop.batch
        finally:
            del repeats.loops[loop]


class _Dispatched(_Loop):
    """The main process makes each batch for all ranks together. `remainder` is the size of the last."""

    def share(self) -> Share | None:
        loader = self._loader
        if not loader.end_of_dataloader or loader._drop_last or loader.submesh_tp:
            return None
        rows = -(-loader.remainder // loader.state.num_processes)
        return Share(max(0, loader.remainder - loader.state.process_index * rows), rows)


class _Sharded(_Loop):
    """Each rank makes its own batches. `remainder` goes by the dataset, of which a sampler may draw more or less."""

    def __init__(self, loader: Any) -> None:
        self._loader = self.collating = loader

    def share(self) -> Share | None:
        loader = self._loader
        if not loader.end_of_dataloader or not loader.in_order:
            return None
        if isinstance(rows := loader.dataset, sys.modules["accelerate.data_loader"].IterableDatasetShard):
            # Each worker would fill up a last batch of its own.
            total = _length(rows.dataset) if loader.num_workers <= 1 and not rows.drop_last else None
            return _last_share(rows, total) if total else None
        if (shard := self._shard()) is None or not shard.even_batches:
            return None
        if (total := self._rows_dealt(shard)) is not None:
            return _last_share(shard, total)
        rest = 0 if shard.split_batches else len(shard.batch_sampler) % shard.num_processes
        return Share(0, 1) if 0 < rest <= shard.process_index else None

    def leaves_a_rank_short(self) -> bool:
        if (shard := self._shard()) is None or shard.even_batches:
            return False
        if not shard.split_batches:
            return bool(len(shard.batch_sampler) % shard.num_processes)
        rest = (self._rows_dealt(shard) or 0) % shard.batch_size
        return bool(0 < rest <= shard.batch_size - shard.batch_size // shard.num_processes)

    def _shard(self) -> Any:
        """What deals a known number of batches to the ranks, and keeps the last of them."""
        module, loader = sys.modules["accelerate.data_loader"], self._loader
        shard = loader.sampler if isinstance(loader.sampler, BatchSampler) else loader.batch_sampler
        while isinstance(shard, module.SkipBatchSampler):
            shard = shard.batch_sampler
        if not isinstance(shard, module.BatchSamplerShard) or shard.drop_last:
            return None
        return shard if _length(shard.batch_sampler) is not None else None

    def _rows_dealt(self, shard: Any) -> int | None:
        batches = shard.batch_sampler
        total = _length(batches.sampler if type(batches) is BatchSampler else self._loader.dataset)
        return total if total and shard.batch_size and -(-total // shard.batch_size) == len(batches) else None


def _last_share(shard: Any, total: int) -> Share | None:
    size = shard.batch_size or 1
    rows = max(1, size // shard.num_processes) if shard.split_batches else size
    rest = total % (rows * shard.num_processes)
    return Share(max(0, rest - shard.process_index * rows), rows) if rest else None


def _length(source: Any) -> int | None:
    try:
        return len(source)
    except (NotImplementedError, TypeError):
        return None


extend(extended_names.ACCELERATOR, save_state=_save_state, load_state=_load_state)
extend(extended_names.SHARDED_LOADER, __iter__=_Sharded.run)
extend(extended_names.DISPATCHING_LOADER, __iter__=_Dispatched.run)
