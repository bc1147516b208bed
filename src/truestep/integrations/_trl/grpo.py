"""Group relative policy optimisation: a window's completions are generated once, and only the update is cut."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from trl.trainer.utils import split_pixel_values_by_grid, unsplit_pixel_values_by_grid

from truestep._compat import assign, patch, trl_names
from truestep._recovery.guard import Failure
from truestep._step.step import Step
from truestep.integrations._trl.task import Task, numbered, summed

# The tokens of a whole generation on all ranks, which TRL passes in each of its batches.
_ITEMS = "num_items_in_batch"
_CLIPS = ("clip_ratio/low_mean", "clip_ratio/high_mean", "clip_ratio/region_mean", "cispo_clip_ratio")
_OF_A_TERM = ("get_off_policy_mask", "get_gamma_weights")
_RATIOS = ("importance_sampling_ratio/mean", "raw_importance_sampling_ratio/mean")


class Grpo(Task):
    """TRL's own settings make a piece's loss its share of the window's, as a mean over its completions."""

    length_setting = "max_completion_length"
    methods = ("compute_loss", "_compute_loss", "_get_per_token_logps_and_entropies", *_OF_A_TERM)

    @property
    def offloads(self) -> bool:
        return False

    def by_example(self, inputs: Any) -> Any:
        return numbered(len(inputs["completion_mask"]), rows=split_pixel_values_by_grid(inputs))

    def for_trl(self, piece: Any) -> Any:
        inputs = unsplit_pixel_values_by_grid(dict(piece["rows"]))
        if inputs.get("num_images") and not sum(inputs["num_images"]) and not len(inputs.get("pixel_values", [0])):
            del inputs["pixel_values"]
        return inputs

    def counts(self, inputs: Any) -> Mapping[str, float]:
        trainer = self.trainer
        rows, tokens = len(inputs["completion_mask"]), float(_mask_of(inputs).sum())
        clips = tokens if trainer.importance_sampling_level == "token" else rows
        ratios = rows if str(trainer.vllm_importance_sampling_mode).startswith("sequence") else tokens
        return {
            "": rows,
            **dict.fromkeys(("kl", "entropy", "sampling/sampling_logp_difference/mean"), tokens),
            **dict.fromkeys(_CLIPS, clips),
            **{f"sampling/{name}": ratios for name in (*_RATIOS, "frac_modified_importance_sampling_ratio")},
        }

    def start_window(self, batches: list[Any], step: Step, model: nn.Module) -> list[Any]:
        trainer, self._started = self.trainer, time.perf_counter()
        trl_names.GRPO_CONFIG.require(trainer.args)
        model.train()
        generated = self._generate(batches, step)
        pieces, counts = super().start_window(generated, step, model), list(map(self.counts, generated))
        self._tokens, self._rows = summed(step, *(sum(each[name] for each in counts) for name in ("entropy", "")))
        # What the policy's term is a mean over, where that is tokens.
        in_generations = sum(float(inputs.get(_ITEMS, 0)) for inputs in generated) / trainer.args.steps_per_generation
        self._items = self._tokens if trainer.loss_type == "bnpo" else in_generations
        # The tokens that get the entropy's bonus, and their mean entropy unless it is the logged one.
        self._with_bonus = self._tokens
        self._entropy: float | None = None
        return self._with_high_entropies(pieces, step, model) if trainer.top_entropy_quantile < 1 else pieces

    def _generate(self, batches: list[Any], step: Step) -> list[Any]:
        """TRL generates, rewards and scores where it prepares a batch. It does so once, and fails on all ranks."""
        trainer = self.trainer

        def prepare(prompts: Any) -> Any:
            inputs = trainer._prepare_inputs(prompts)
            assign(trainer, _step=trainer._step + 1)
            return inputs

        if trainer.use_vllm:  # Its workers may wait for each other where no rank that has failed can answer.
            return list(map(prepare, batches))
        outcome = step._guard.run(lambda: list(map(prepare, batches)), step._plan.reset_engines, undoable=False)
        if not isinstance(outcome, Failure):
            return outcome.value
        if not outcome.out_of_memory:
            raise outcome.exception()
        raise torch.OutOfMemoryError(
            f"Generating and scoring the completions has run out of memory on rank {outcome.cause.rank}, and is not "
            "cut. Lower generation_batch_size or steps_per_generation, per_device_train_batch_size, or "
            f"max_completion_length. {outcome.cause.message}"
        ) from outcome.error

    def _with_high_entropies(self, pieces: list[Any], step: Step, model: nn.Module) -> list[Any]:
        """The quantile is the whole window's, so each piece carries its part of the mask."""
        trainer, masks = self.trainer, [_mask_of(piece["rows"]) for piece in pieces]
        widest = max(mask.size(1) for mask in masks)

        def widened(field: torch.Tensor) -> torch.Tensor:
            """Completions end in the last column."""
            return nn.functional.pad(field, (widest - field.size(1), 0))

        entropies = torch.cat(self.measured(pieces, step, model, lambda outputs: widened(outputs.entropy)))
        high = trainer.get_high_entropy_mask(
            entropies, torch.cat(list(map(widened, masks))), 1 - trainer.top_entropy_quantile
        )
        total, self._with_bonus = summed(step, float(entropies[high].double().sum()), float(high.sum()))
        self._entropy = total / max(self._with_bonus, 1)
        parts = zip(pieces, high.split(list(map(len, masks))), masks, strict=True)
        return [piece | {"high": part[:, -mask.size(1) :]} for piece, part, mask in parts]

    def prepared_once(self) -> contextlib.AbstractContextManager[object]:
        return patch(self.trainer, _prepare_inputs=lambda inputs: inputs)

    def reweighed(self, piece: Any, inputs: Any) -> contextlib.AbstractContextManager[object]:
        """To TRL, the piece is a whole generation, with as many tokens in a row as the window has."""
        trainer, stack = self.trainer, contextlib.ExitStack()
        high = piece.get("high", _mask_of(inputs))
        part = len(high) / self._rows
        items = self._items * part * trainer.accelerator.num_processes or 1.0
        # TRL raises a count to 1, and divides it by the steps.
        inputs[_ITEMS] = torch.tensor(max(items, 1.0), device=high.device)
        stack.enter_context(patch(trainer.args, steps_per_generation=max(items, 1.0) / items))
        # TRL moves the last four on, in every pass.
        settings = patch(
            trainer,
            loss_type="dapo" if trainer.loss_type == "bnpo" else trainer.loss_type,  # They differ only in that count.
            entropy_coef=trainer.entropy_coef * float(high.sum()) / max(self._with_bonus, 1) / part,
            current_gradient_accumulation_steps=1,
            get_high_entropy_mask=lambda *_, **__: high.bool(),
            _step=trainer._step,
            _current_train_step_time=0.0,
            _last_world_entropy=trainer._last_world_entropy,
            _entropy_window_stats=None,
        )
        stack.enter_context(settings)
        return stack

    def end_window(self, logged: Mapping[str, float]) -> None:
        trainer, args = self.trainer, self.trainer.args
        entropy = logged.get("entropy", 0.0) if self._entropy is None else self._entropy
        if trainer.use_adaptive_entropy and math.isfinite(entropy):
            if entropy <= args.entropy_target:
                coefficient = min(trainer.entropy_coef + args.entropy_coef_delta, args.entropy_coef_max)
            else:
                coefficient = max(trainer.entropy_coef - args.entropy_coef_delta, args.entropy_coef_min)
            assign(trainer, entropy_coef=coefficient, _last_world_entropy=entropy)
        if trainer._entropy_bonus_enabled:
            trainer._metrics["train"]["entropy_coef"].append(trainer.entropy_coef)
        trainer._metrics["train"]["step_time"].append(time.perf_counter() - self._started)


def _mask_of(inputs: Any) -> torch.Tensor:
    mask: torch.Tensor = inputs["completion_mask"] * inputs.get("tool_mask", 1)
    return mask
