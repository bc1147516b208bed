"""Where a Step meets the loop of Transformers' Trainer."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import transformers
from transformers.utils.import_utils import is_sagemaker_mp_enabled, is_torch_xla_available

from truestep._comm.control import Control
from truestep._compat import framework_names, patch
from truestep._frameworks.accelerate import unwrapped
from truestep.integrations import _loss_graph

_CALLBACKS = ("on_pre_optimizer_step", "on_optimizer_step")
_CLIPPING = ("_clip_grad_norm", "_get_grad_norm")
_OWN_COUNT = "a subclass that counts num_items_in_batch itself. Remove that, and return a mean from compute_loss"


class TrainerHooks:
    """Trainer's private methods, each passed on to a method of `TrainerMixin`."""

    _truestep_open: Callable[[], Any]
    _truestep_close: Callable[[], None]
    _truestep_norm: Callable[[], float]
    _truestep_save: Callable[[str, Callable[[], None]], None]
    _truestep_load: Callable[[str], None]
    _truestep_options: dict[str, Any]
    _truestep_has_gradients = False

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        self._truestep_close()
        prepared = super()._prepare_for_training(*args, **kwargs)  # type: ignore[misc]
        self._truestep_open()
        return prepared

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            self._truestep_load(checkpoint)  # First, or state that was kept for master weights would be rounded.
        super()._load_optimizer_and_scheduler(checkpoint)  # type: ignore[misc]

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        inherited = super()._save_optimizer_and_scheduler  # type: ignore[misc]
        self._truestep_save(output_dir, lambda: inherited(output_dir))

    def _clip_grad_norm(self, *args: Any, **kwargs: Any) -> Any:
        inherited = super()._clip_grad_norm  # type: ignore[misc]
        return inherited(*args, **kwargs) if self._truestep_has_gradients else self._truestep_norm()

    def _get_grad_norm(self, *args: Any, **kwargs: Any) -> Any:
        inherited = super()._get_grad_norm  # type: ignore[misc]
        return inherited(*args, **kwargs) if self._truestep_has_gradients else self._truestep_norm()


def has_own_clip(trainer: Any) -> bool:
    """Whether a subclass clips or measures the gradients. DeepSpeed shows it none, and clips by itself."""
    subclasses = [vars(each) for each in type(trainer).__mro__ if each not in (TrainerHooks, transformers.Trainer)]
    return not trainer.is_deepspeed_enabled and any(name in own for own in subclasses for name in _CLIPPING)


def _run_own_clip(trainer: Any) -> Any:
    """As stock's loop does. Returns the norm to log."""
    clips = (trainer.args.max_grad_norm or 0) > 0 and "clip" not in trainer._truestep_options
    with patch(trainer, _truestep_has_gradients=True):
        norm = trainer._clip_grad_norm(trainer.model_wrapped) if clips else None
        return trainer._get_grad_norm(trainer.model_wrapped, grad_norm=norm)


def require_trainer() -> None:
    framework_names.TRAINER.require(transformers.Trainer)
    framework_names.REBALANCING_SAMPLER.require(transformers.trainer_pt_utils.BatchRebalanceSampler)
    framework_names.SAMPLER_SHARD.require()
    framework_names.GRADIENT_STATE.require()
    framework_names.TRANSFORMERS.check_version()
    _loss_graph.require_names()


def require_supported(trainer: Any) -> None:
    args, parallelism = trainer.args, trainer.accelerator.parallelism_config
    framework_names.TRAINING_ARGUMENTS.require(args)
    framework_names.CALLBACK_HANDLER.require(trainer.callback_handler)
    framework_names.ACCELERATOR.require(trainer.accelerator)
    optimizer = str(getattr(args.optim, "value", args.optim))
    unsupported = {
        "DataParallel. Launch with torchrun, or make one GPU visible": args.n_gpu > 1,
        _OWN_COUNT: type(trainer)._get_num_items_in_batch is not transformers.Trainer._get_num_items_in_batch,
        "XLA. Use the stock Trainer": is_torch_xla_available() and args.device.type == "xla",
        "SageMaker's model parallelism. Use FSDP": is_sagemaker_mp_enabled(),
        "context or sequence parallelism. Use Step with Layout(data=) in a loop of your own": parallelism is not None
        and (parallelism.cp_enabled or parallelism.sp_enabled),
        "a model that from_pretrained has sharded. Load it whole, and set fsdp in TrainingArguments": (
            trainer.is_distributed_loading_by_transformers
        ),
        f"optim='{optimizer}', which steps during the backward. Choose another": "lomo" in optimizer
        or optimizer.endswith("_layerwise"),
    }
    if found := [what for what, present in unsupported.items() if present]:
        raise ValueError(f"truestep's Trainer does not work with {found[0]}.")


def window_of(trainer: Any, get_batch_samples: Callable[[], Any]) -> list[Any]:
    """A training window, without Trainer's own count and its collective. Evaluation still uses them."""
    with patch(trainer, _get_num_items_in_batch=lambda *_: None):
        batches, count = get_batch_samples()
    if count is not None:
        raise ValueError(f"truestep's Trainer does not work with {_OWN_COUNT}.")
    return list(batches)


def is_stock(training_step: Any) -> bool:
    code = getattr(getattr(training_step, "__func__", None), "__code__", None)
    return code is not None and code.co_filename == inspect.getfile(transformers.Trainer)


@contextlib.contextmanager
def optimizer_callbacks(trainer: Any, control: Control) -> Iterator[dict[str, Any]]:
    """Run a subclass's clip, and the callbacks around the optimizer's step, while the gradients exist.

    Yields the events that have run, the first with the norm that such a clip has returned.
    """
    handler, inner, ran = trainer.callback_handler, unwrapped(trainer.optimizer), dict[str, Any]()
    clips = has_own_clip(trainer)

    def hook_for(event: str) -> Callable[..., None]:
        def hook(*_: object) -> None:
            if event in ran:  # A subclass's step may call its parent's, which runs the hooks again.
                return
            ran[event] = None
            # Every rank gets here once, so a callback may take a norm. The loss scale is out of the gradients.
            with patch(control, in_attempt=False), patch(trainer.accelerator, unscale_gradients=lambda *_, **__: None):
                if clips and event == _CALLBACKS[0]:
                    ran[event] = _run_own_clip(trainer)
                trainer.control = getattr(handler, event)(trainer.args, trainer.state, trainer.control)

        return hook

    with contextlib.ExitStack() as stack:
        # Only where there is a listener: with a hook, a fused optimizer cannot take over the clip's multiply.
        if clips or (not trainer.is_deepspeed_enabled and any(map(_listens, handler.callbacks))):
            stack.enter_context(inner.register_step_pre_hook(hook_for(_CALLBACKS[0])))
            stack.enter_context(inner.register_step_post_hook(hook_for(_CALLBACKS[1])))
        yield ran


def _listens(callback: Any) -> bool:
    stock = transformers.TrainerCallback
    return any(getattr(getattr(callback, name), "__func__", None) is not getattr(stock, name) for name in _CALLBACKS)


def pass_over_the_loops_step(trainer: Any, events: dict[str, Any], stack: contextlib.ExitStack) -> None:
    """The loop's own `optimizer.step()` and the callbacks that have run do nothing. After them, `stack` is closed."""
    handler = trainer.callback_handler
    after = handler.on_optimizer_step

    def last(args: Any, state: Any, control: Any) -> Any:
        stack.close()
        return control if _CALLBACKS[1] in events else after(args, state, control)

    stack.enter_context(patch(trainer.optimizer, step=lambda: None))
    stack.enter_context(patch(handler, on_optimizer_step=last))
    if has_own_clip(trainer):
        norm = events.get(_CALLBACKS[0], trainer.last_report.grad_norm)
        stack.enter_context(patch(trainer, _clip_grad_norm=lambda *_, **__: norm, _get_grad_norm=lambda *_, **__: norm))
    if _CALLBACKS[0] in events:
        stack.enter_context(patch(handler, on_pre_optimizer_step=lambda args, state, control: control))
