"""Group relative policy optimisation: a window's completions are generated once, and only the update is cut."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from trl.trainer.utils import split_pixel_values_by_grid, unsplit_pixel_values_by_grid

from truestep._compat import assign, patch
from truestep.integrations._trl.loss import ByExample

# TRL divides these by the tokens of a whole generation, which it passes in the batch.
_BY_GENERATION = ("dapo", "cispo", "vespo")
_ITEMS = "num_items_in_batch"
# The mean entropy of the tokens that get the bonus, by which TRL adapts it.
_BONUS = "entropy_of_bonus"
_CLIPS = ("clip_ratio/low_mean", "clip_ratio/high_mean", "clip_ratio/region_mean", "cispo_clip_ratio")
_RATIOS = ("importance_sampling_ratio/mean", "raw_importance_sampling_ratio/mean")


class GrpoLoss(ByExample):
    """TRL's own settings make each microbatch's loss its share of the window's, as a mean over its completions."""

    def couplings(self) -> list[str]:
        return ["top_entropy_quantile below 1"] * (self._trainer.top_entropy_quantile < 1) + super().couplings()

    def to_cut(self, batches: list[Any]) -> list[Any]:
        self._started = time.perf_counter()
        generated = list(map(self._generate, batches))
        counts = list(map(self.counts, generated))
        tokens, self._rows = self.summed(*(sum(each[name] for each in counts) for name in ("entropy", "rows")))
        self._tokens_per_row = tokens / max(self._rows, 1)
        self._generated = sum(float(inputs.get(_ITEMS, 0)) for inputs in generated)
        # One level down, images that go by row are not taken for a processor's.
        return [{"rows": split_pixel_values_by_grid(inputs)} for inputs in generated]

    def _generate(self, prompts: Any) -> Any:
        """What TRL does before and after a batch's update."""
        trainer = self._trainer
        trainer.model_wrapped.train()
        if callable(getattr(trainer.optimizer, "train", None)):
            trainer.optimizer.train()
        try:
            inputs = trainer._prepare_inputs(prompts)
        except torch.OutOfMemoryError as error:
            raise torch.OutOfMemoryError(
                "Generating and scoring the completions does not fit, and is not cut. Lower steps_per_generation, "
                f"generation_batch_size or max_completion_length. {error}"
            ) from error
        assign(trainer, _step=trainer._step + 1)
        return inputs

    def for_trl(self, piece: Any) -> Any:
        inputs = unsplit_pixel_values_by_grid(dict(piece["rows"]))
        if "num_images" in inputs and not sum(inputs["num_images"]) and not len(inputs.get("pixel_values", [0])):
            del inputs["pixel_values"]
        if _ITEMS in inputs:  # TRL takes it for that of a whole generation, on all ranks.
            self._items_here = self._generated * len(inputs["completion_mask"]) / self._rows
            self._items_here *= self._trainer.accelerator.num_processes
            inputs[_ITEMS] = inputs[_ITEMS].new_tensor(self._items_here, dtype=torch.float32)
        return inputs

    def counts(self, inputs: Any) -> Mapping[str, float]:
        trainer, mask = self._trainer, inputs["completion_mask"]
        rows, tokens = len(mask), float((mask * inputs.get("tool_mask", 1)).sum())
        clips = tokens if trainer.importance_sampling_level == "token" else rows
        ratios = rows if str(trainer.vllm_importance_sampling_mode).startswith("sequence") else tokens
        return {
            **dict.fromkeys(("", "rows"), rows),
            **dict.fromkeys(("kl", "entropy", "sampling/sampling_logp_difference/mean"), tokens),
            **dict.fromkeys(_CLIPS, clips),
            **{f"sampling/{name}": ratios for name in (*_RATIOS, "frac_modified_importance_sampling_ratio")},
            "policy_loss": tokens if trainer.loss_type == "bnpo" else rows,
        }

    def around_step(self, inputs: Any) -> contextlib.AbstractContextManager[object]:
        trainer = self._trainer
        return patch(trainer, _prepare_inputs=lambda inputs: inputs, _step=trainer._step, _current_train_step_time=0.0)

    @contextlib.contextmanager
    def around_loss(self) -> Iterator[None]:
        """TRL divides every term by the steps of accumulation, so that sets the policy's weight, and the other terms'
        coefficients make up for it.
        """
        trainer, tokens = self._trainer, self.counted["entropy"]
        share = tokens / self.counted["rows"] / self._tokens_per_row if tokens else 1.0
        divisor = 1 / share if trainer.loss_type == "bnpo" else 1.0
        if trainer.loss_type in _BY_GENERATION and tokens:
            divisor = min(self._items_here, 1.0) or 1.0  # TRL raises a count to 1.
        weights = {
            "current_gradient_accumulation_steps": divisor,
            "entropy_coef": trainer.entropy_coef * share * divisor,
            "router_aux_loss_coef": trainer.router_aux_loss_coef * divisor,
        }
        # At the end of a window TRL would adapt the bonus, in every pass.
        unfinished = patch(trainer.accelerator.gradient_state, sync_gradients=False)
        with super().around_loss(), unfinished, patch(trainer, **weights, _entropy_window_stats=None):
            yield
            if trainer._entropy_window_stats is not None:
                total, count = trainer._entropy_window_stats.tolist()
                self.counted = {**self.counted, _BONUS: count}
                self.logged[_BONUS].append(total / max(count, 1))

    def finish(self, metrics: dict[str, Any]) -> None:
        trainer, entropy = self._trainer, metrics.pop(_BONUS, None)
        if entropy is not None and math.isfinite(entropy):
            args, coefficient = trainer.args, trainer.entropy_coef
            if entropy <= args.entropy_target:
                coefficient = min(coefficient + args.entropy_coef_delta, args.entropy_coef_max)
            else:
                coefficient = max(coefficient - args.entropy_coef_delta, args.entropy_coef_min)
            assign(trainer, entropy_coef=coefficient, _last_world_entropy=entropy)
        if trainer._entropy_bonus_enabled:
            metrics["entropy_coef"] = trainer.entropy_coef
        super().finish(metrics | {"step_time": time.perf_counter() - self._started})
