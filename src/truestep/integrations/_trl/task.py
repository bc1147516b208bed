"""What each of TRL's trainers must say of its batches and its terms, so that they can be cut."""

from __future__ import annotations

import abc
import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch import nn

from truestep._comm import c10d
from truestep._compat import patch, wrap
from truestep._reducers import Cat, Mean, Sum
from truestep._step.step import Step
from truestep.integrations import _counting
from truestep.integrations._trainer import window as windows
from truestep.integrations._trl import logs

TOPIC = "counting a TRL trainer's window"


class Task(abc.ABC):
    """A piece is some examples of a collated batch, one in each row. TRL's own code computes its loss."""

    # The setting that shortens an example.
    length_setting: ClassVar[str] = "max_length"
    # Whether a piece's loss is a mean over its examples. Otherwise Trainer finds its count.
    goes_by_example: ClassVar[bool] = True
    # How many of the model's rows an example makes. TRL stacks them in as many blocks.
    blocks: ClassVar[int] = 1
    # The trainer's methods that have a part in a piece's loss.
    methods: ClassVar[tuple[str, ...]] = ("compute_loss", "_compute_loss", "_prepare_inputs")

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self._is_in_piece = False

    @property
    def offloads(self) -> bool:
        """Whether TRL's `training_step` moves the activations away, and so must see the backward."""
        return bool(self.trainer.args.activation_offloading)

    def by_example(self, inputs: Any) -> Any:
        """A collated batch as one piece."""
        return inputs

    def for_trl(self, piece: Any) -> Any:
        return piece

    @abc.abstractmethod
    def counts(self, inputs: Any) -> Mapping[str, float]:
        """What each logged number is a mean over, in TRL's form of a piece. "" serves for all others."""

    def couplings(self) -> list[str]:
        """The settings under which the loss of an example depends on the others in its batch."""
        return ["a router_aux_loss_coef other than 0"] * bool(self.trainer.aux_loss_enabled)

    def start_window(self, batches: list[Any], step: Step, model: nn.Module) -> list[Any]:
        """Count what the terms are weighed by, and return each batch as a piece. A collective."""
        with step.layout._control.raise_on_all(TOPIC):
            return list(map(self.by_example, batches))

    def end_window(self, logged: Mapping[str, float]) -> None:  # noqa: B027
        """What TRL does in a window's last batch."""

    def start_evaluating(self, inputs: Any) -> Any:
        """As `start_window`, for one batch on this rank."""
        return self.by_example(inputs)

    def whole_in_evaluation(self) -> list[str]:
        """The settings that couple examples in a way that a trial on two of them could miss."""
        return []

    def prepared_once(self) -> contextlib.AbstractContextManager[object]:
        """Under which the trainer's `_prepare_inputs` may be given a piece."""
        return contextlib.nullcontext()

    def reweighed(self, piece: Any, inputs: Any) -> contextlib.AbstractContextManager[object]:
        """Settings under which terms with another count are the piece's share of the window's."""
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def running(self, piece: Any, entries: list[logs.Entry]) -> Iterator[Any]:
        """Yields what to give to TRL, whose state stays as it was. What it logs goes to `entries`."""
        inputs = self.for_trl(piece)
        logging = logs.apart(self.trainer, self.counts(inputs), entries)
        with logging, patch(self, _is_in_piece=True), self.prepared_once(), self.reweighed(piece, inputs):
            yield inputs

    def around_own_loss(self) -> contextlib.AbstractContextManager[object]:
        """TRL's loss communicates only to log, and the ranks' pieces may differ in size."""
        if not self._is_in_piece:
            return contextlib.nullcontext()
        return wrap(self.trainer.accelerator, gather=_own, gather_for_metrics=_own, reduce=_own)

    def reference(self, inputs: Any) -> Mapping[str, torch.Tensor]:
        """What the loss would compute with another model, for each example."""
        return {}

    def layers_of_reference(self) -> list[nn.Module]:
        return []

    def given(self, reference: Mapping[str, torch.Tensor], inputs: Any) -> contextlib.AbstractContextManager[Any]:
        """Yields the inputs with which the loss uses that instead."""
        return contextlib.nullcontext(inputs)

    def to_join(self, fields: Mapping[str, torch.Tensor]) -> dict[str, Cat | Sum]:
        """What the loss of a whole batch needs of a piece's outputs, which have a value for each token."""
        return {name: Cat(field.unflatten(0, (self.blocks, -1)).transpose(0, 1)) for name, field in fields.items()}

    def joined(self, field: torch.Tensor) -> torch.Tensor:
        """One of those, of all pieces, as the loss takes it."""
        return field.transpose(0, 1).flatten(0, 1)

    def loss_of_batch(self, model: Callable[..., object], inputs: Any) -> Mean:
        """Of a whole collated batch, beside the others of its window."""
        examples = self.counts(inputs)[""]
        return Mean(_counting.widened(self.trainer.compute_loss(model, inputs)) * examples, examples)

    def model_outputs(self, model: nn.Module, inputs: Any) -> Any:
        """Those of the first forward in the loss."""
        seen: list[Any] = []
        hook = model.register_forward_hook(lambda _, __, outputs: seen.append(outputs))
        with hook, self.trainer.compute_loss_context_manager():
            self.trainer.compute_loss(model, inputs)
        return seen[0]

    def measured(
        self, pieces: list[Any], step: Step, model: nn.Module, measure: Callable[[Any], torch.Tensor]
    ) -> list[torch.Tensor]:
        """For each piece, what is read off the outputs of a pass without gradients, by example. A collective."""

        def run(part: windows.Window) -> dict[str, Cat]:
            with self.running(part[0].inputs, []) as inputs:
                found = measure(self.model_outputs(model, self.trainer._prepare_inputs(inputs)))
            return {"found": Cat(found, local=True)}

        model.train()
        window = windows.of(pieces, step._plan.media)
        try:
            found = step.evaluate(run, window)
        except torch.OutOfMemoryError as error:
            raise self.out_of_memory(error) from error
        sizes = [int(self.counts(self.for_trl(piece))[""]) for piece in pieces]
        return list(found["found"].to(self.trainer.args.device).split(sizes)) if pieces else []

    def out_of_memory(self, cause: BaseException, *, is_whole: bool = False) -> torch.OutOfMemoryError:
        """`auto_find_batch_size` goes by the first words."""
        length, setting = self.length_setting, "".join(f" with {each}" for each in self.couplings()[:1])
        advice = f"Lower {length}, or per_device_train_batch_size if the batch could not be cut."
        if is_whole:
            advice = f"Lower per_device_train_batch_size or {length}: this loss{setting} needs each batch whole."
        return torch.OutOfMemoryError(f"Trainer has run out of memory. {advice} {cause}")


def _own(collective: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """A subclass that is listed after truestep's class also runs in here, and its loss may need the other ranks."""
    is_trls = sys._getframe(1).f_globals.get("__name__", "").startswith("trl.trainer.")
    return tensor if is_trls else collective(tensor, *args, **kwargs)


def numbered(examples: int, **parts: Any) -> dict[str, Any]:
    """A piece. Trainer counts the rows of its first tensor, and takes no field further down for labels."""
    return {"examples": torch.arange(examples, device=c10d.CPU), **parts}


def summed(step: Step, *own: float) -> list[float]:
    """Over all ranks."""
    return step.layout._control.sum_of(TOPIC, torch.tensor(own, dtype=torch.float64, device=c10d.CPU)).tolist()
