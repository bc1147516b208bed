"""Counting each weight once, and checking that ranks taken to hold copies do hold them."""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from truestep import _kernels
from truestep._comm.c10d import CPU
from truestep._comm.checksums import zero_sum_weight
from truestep._comm.control import Control
from truestep._errors import LayoutError
from truestep._layout.global_layout import GlobalLayout
from truestep._torch import dtensor

_TOPIC = "checking copies"
_COLUMNS = 4096


class NormWeights(NamedTuple):
    """For some of this rank's parameters: how their local sums of squares enter the sums over all ranks."""

    weights: torch.Tensor
    # Rows: one over the number of copies; a weight that sums to zero over the copies; 1 until they are checked.
    matrix: torch.Tensor
    # What the norm has worked out from these, under keys of its own. It is dropped with them.
    plans: dict[object, Any]


class Copies:
    """The part of a layout that the norm needs. It holds no tensor of the model."""

    def __init__(
        self, global_layout: GlobalLayout, control: Control, group: dist.ProcessGroup | None, device: torch.device
    ) -> None:
        self.global_layout, self.control, self.group, self.device = global_layout, control, group, device
        self._unchecked = set(range(len(global_layout.copied_weights)))
        self._norm_weights: dict[tuple[int, ...], NormWeights] = {}
        self.calls = 0
        # Messages for `LayoutError`: by index, for parameters that cannot be trained as declared; and one that this
        # rank's latest attempt gave rise to.
        self.undeclared: dict[int, str] = {}
        self.objection: str | None = None
        # The parameters whose values have been compared.
        self.trained: set[int] = set()
        self._last: tuple[torch.Tensor, torch.Event] | None = None
        # Kernels on accelerators add in no fixed order, often under autocast, so copies there differ by more.
        self.rounding = 1e-4 if device.type == "cpu" else 3e-2

    @property
    def all_checked(self) -> bool:
        return not self._unchecked

    def add_up(self, vector: torch.Tensor, op: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM) -> torch.Tensor:
        if self.group is not None:
            dist.all_reduce(vector, op, self.group)
        return vector

    def norm_weights(self, indices: tuple[int, ...]) -> NormWeights:
        if (norm_weights := self._norm_weights.get(indices)) is None:
            placements = [self.global_layout.placements[index] for index in indices]
            rows = [
                [1 / len(s.holders) for s in placements],
                [zero_sum_weight(s.position, len(s.holders)) / len(s.holders) ** 2 for s in placements],
                [s.copied in self._unchecked for s in placements],
            ]
            weights = _kernels.upload([s.weight for s in placements], torch.int64, self.device)
            matrix = torch.tensor(rows, dtype=torch.float64, device=CPU).to(self.device, non_blocking=True)
            norm_weights = NormWeights(weights, matrix, {})
            if len(self._norm_weights) >= 16:
                self._norm_weights.clear()
            self._norm_weights[indices] = norm_weights
        return norm_weights

    def in_doubt(self, total: float, drift: float, unchecked: float) -> bool:
        """Whether the sums that `NormWeights.matrix` gave call for `check_gradients`. The same on every rank."""
        return math.isfinite(total) and (unchecked > 0 or abs(drift) > self.rounding / 4 * total)

    def exchange_last(self, sums: torch.Tensor) -> list[float]:
        """Start copying `sums` off the accelerator, and return those of the last call, which have long arrived."""
        last, self._last = self._last, (sums.to(CPU, non_blocking=True), torch.Event(sums.device))
        self._last[1].record(torch.accelerator.current_stream(sums.device))
        if last is None:
            return [0.0] * len(sums)
        last[1].synchronize()
        return last[0].tolist()

    def check_gradients(self, indices: Sequence[int], grads: Sequence[torch.Tensor], advice: str = "") -> None:
        """Raise on every rank unless all copies have the same gradient. Those not listed count as zero."""
        remedy = advice + (
            "If each holds its own piece, such as its own experts, pass sharded={{'{name}': group}} to Layout. If "
            "each holds a part of the gradient, pass partial={{'{name}': group}}. If they are pipeline stages, pass "
            "stages=group. If they see different tokens, pass data=group to a Step's Layout, or reduce the gradients "
            "first (a last backward under no_sync does not)."
        )
        self._unchecked -= self._compare(indices, grads, "gradients", remedy, self.objection)
        self._norm_weights.clear()

    def check_weights(self, indices: Sequence[int], weights: Sequence[torch.Tensor]) -> None:
        remedy = (
            "If they are one weight, give it the same values on every rank: use one seed or one checkpoint. If each "
            "holds its own piece, such as its own experts, pass sharded={{'{name}': group}} to Layout. If they are "
            "pipeline stages, pass stages=group. If they train different models, pass group=."
        )
        objection = next((self.undeclared[index] for index in indices if index in self.undeclared), None)
        self._compare(indices, weights, "values", remedy, objection)
        self.trained.update(indices)

    def check_frozen(self, indices: Sequence[int], weights: Sequence[torch.Tensor]) -> None:
        remedy = (
            "It is frozen, so each rank would compute with its own for good. Give it the same values on every rank: "
            "use one seed or one checkpoint. If each is to hold its own, pass sharded={{'{name}': group}} to Layout."
        )
        self._compare(indices, weights, "values", remedy, None)

    def check_drift(self, indices: Sequence[int], weights: Sequence[torch.Tensor]) -> None:
        remedy = (
            "They were equal before and have drifted apart. Give them the same optimizer settings and state on every "
            "rank, and change or load them on every rank alike. A forward must not change them by the rows that it "
            "sees, as Embedding(max_norm=) does."
        )
        self._compare(indices, weights, "values", remedy, None)

    def check_same_choice(self, dtypes: Mapping[int, object]) -> None:
        """Raise on every rank unless all copies of a parameter are trained, in the same `dtypes`, or none is."""
        marks = {
            index: torch.tensor([index in dtypes, zlib.crc32(repr(dtypes.get(index)).encode())], device=CPU).double()
            for index in range(len(self.global_layout.placements))
        }
        highest, lowest = self._extremes(marks, 2)
        if differing := (highest > lowest).nonzero().tolist():
            copied, in_dtypes = differing[0]
            name = self.global_layout.names[self.global_layout.copied_weights[copied]]
            raise LayoutError(
                f"'{name}' has a different grad_dtype or reduce_dtype on some ranks that hold it. Set them alike."
                if in_dtypes
                else f"'{name}' is trained on some of the ranks that hold it and not on others. On all of them, give "
                "it to the optimizer and set requires_grad alike."
            )

    def _compare(
        self, indices: Sequence[int], tensors: Sequence[torch.Tensor], what: str, remedy: str, objection: str | None
    ) -> set[int]:
        """Returns the pieces that were equal and not zero."""
        placements = self.global_layout.placements
        marks = dict.fromkeys(range(len(placements)), torch.zeros(4, dtype=torch.float64, device=CPU))
        with self.control.raise_on_all(_TOPIC, LayoutError):
            if objection is not None:
                raise LayoutError(objection)
            for index, tensor in zip(indices, tensors, strict=True):
                if placements[index].copied is not None and not dtensor.is_opaque(tensor):
                    rounding = max(self.rounding, 3e-2 if tensor.element_size() < 4 else 0)
                    marks[index] = torch.cat([fingerprint(tensor), torch.tensor([rounding], device=CPU)])
        highest, lowest = self._extremes(marks, 4)
        norms, tolerances = highest[:, 0], highest[:, 3]
        # A gradient that should be zero is all rounding, so it is measured against the whole model's.
        allowed = tolerances * norms.clamp(min=0.01 * float(norms.nan_to_num(0, 0, 0).norm()))
        excess = ((highest - lowest)[:, :3].amax(1) / allowed).nan_to_num(0)
        if excess.numel() and excess.max() > 1:
            raise self._mismatch(int(excess.argmax()), marks, what, remedy)
        return set((norms > 0).nonzero().flatten().tolist())

    def _extremes(self, marks: dict[int, torch.Tensor], width: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The largest and smallest mark among the copies of each piece."""
        slots = torch.full(
            (len(self.global_layout.copied_weights), 2, width), -math.inf, dtype=torch.float64, device=CPU
        )
        for index, mark in marks.items():
            if (copied := self.global_layout.placements[index].copied) is not None:
                slots[copied] = torch.maximum(slots[copied], torch.stack([mark, -mark]))
        if slots.numel():
            self.control.maximum_of(_TOPIC, slots)
        return slots[:, 0], -slots[:, 1]

    def _mismatch(self, copied: int, marks: dict[int, torch.Tensor], what: str, remedy: str) -> LayoutError:
        own = [
            mark[:3].tolist() for index, mark in marks.items() if self.global_layout.placements[index].copied == copied
        ]
        gathered = zip(self.control.ranks, self.control.gather(_TOPIC, own or None), strict=True)
        (first, reference), *others = [(rank, mark) for rank, found in gathered for mark in found or ()]
        second = max(others, key=lambda other: math.dist(other[1], reference))[0]
        name = self.global_layout.names[self.global_layout.copied_weights[copied]]
        return LayoutError(
            f"'{name}' has different {what} on ranks {first} and {second}, which were taken to hold copies. "
            + remedy.format(name=name)
        )


def fingerprint(tensor: torch.Tensor, width: int = 2) -> torch.Tensor:
    """A tensor's norm and `width` fixed random projections. Tensors a distance d apart differ by about d in each."""
    device = CPU if tensor.device.type == "mps" else tensor.device
    columns, rows = (factor.to(device) for factor in _directions(width))
    projections = torch.zeros(width, dtype=torch.float64, device=device)
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    offset = 0
    for chunk in _kernels.chunks(tensor.detach()):
        # Padded at both ends, so that an element's place in the grid does not depend on how the tensor was chunked.
        before, after = offset % _COLUMNS, -(offset + len(chunk)) % _COLUMNS
        grid = torch.nn.functional.pad(chunk.to(device).double(), (before, after)).view(-1, _COLUMNS)
        row_numbers = torch.arange(offset // _COLUMNS, offset // _COLUMNS + len(grid), device=device)
        projections += (grid @ columns * rows[row_numbers % len(rows)]).sum(0)
        offset += len(chunk)
    return torch.cat([_kernels.squares([tensor], CPU).sqrt(), projections.cpu()])


@functools.cache
def _directions(width: int) -> tuple[torch.Tensor, torch.Tensor]:
    generator = torch.Generator(CPU).manual_seed(0)
    columns = torch.randn(_COLUMNS, width, dtype=torch.float64, device=CPU, generator=generator)
    return columns, torch.randn(8191, width, dtype=torch.float64, device=CPU, generator=generator).sign()
