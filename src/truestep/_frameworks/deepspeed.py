"""DeepSpeed: a Step's state in the engine's checkpoints."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from truestep._compat import extended_names
from truestep._compat.extending import extend
from truestep._frameworks import checkpoints


def _save_checkpoint(save: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(save).bind(engine, *args, **kwargs)
    if saved := checkpoints.save(_optimizers(engine), writing=True):
        call.arguments["client_state"] = {**(call.arguments.get("client_state") or {}), checkpoints.KEY: saved}
    return save(*call.args, **call.kwargs)


def _load_checkpoint(load: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    """A Step's history belongs with the optimizer's, and is loaded if that is."""
    asked = inspect.signature(load).bind(engine, *args, **kwargs).arguments
    path, client_state = load(engine, *args, **kwargs)
    if path is not None:
        saved = client_state.pop(checkpoints.KEY, None)
        resumes = asked.get("load_optimizer_states", True) and not asked.get("load_module_only")
        checkpoints.load(_optimizers(engine), saved if resumes else None)
    return path, client_state


def _optimizers(engine: Any) -> list[object]:
    return [] if engine.basic_optimizer is None else [engine.basic_optimizer]


extend(extended_names.ENGINE, save_checkpoint=_save_checkpoint, load_checkpoint=_load_checkpoint)
