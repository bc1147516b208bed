"""Reading a recording, and adding the ranks' parts up to whole copies of each parameter."""

from __future__ import annotations

import collections
import dataclasses
import math
from pathlib import Path
from typing import Any, NamedTuple

import torch

from truestep._check.commands import names_in
from truestep._check.recorder import archive
from truestep._check.recorder.errors import CheckError
from truestep._check.recorder.sketch import HEAD, PEAK, SQUARES, narrowed


class Taken(NamedTuple):
    """Sketches of one step of a parameter."""

    before: torch.Tensor
    gradient: torch.Tensor
    after: torch.Tensor
    # The gradient again, where no clip was seen.
    unclipped: torch.Tensor
    has_gradient: bool
    settings: dict[str, Any]

    @property
    def update(self) -> torch.Tensor:
        return (self.after - self.before)[HEAD:]


@dataclasses.dataclass(eq=False)
class Copy:
    """A whole parameter as some ranks hold it together, or one rank's part of that."""

    names: list[str]
    shape: tuple[int, ...]
    ranks: tuple[int, ...]
    dtype: str
    # Of the values that the optimizer changes, which may be a master copy.
    stored: str
    elements: int
    start: torch.Tensor
    # Empty for a parameter that no optimizer holds.
    steps: list[Taken] = dataclasses.field(default_factory=list)
    # If it has a gradient all the same: its weights before each step, once for each of its rank's optimizers.
    watched: dict[int, list[torch.Tensor]] = dataclasses.field(default_factory=dict)

    def at(self, step: int) -> Taken:
        """A step that it did not take left it as it was."""
        if step <= len(self.steps):
            return self.steps[step - 1]
        last = self.steps[-1].after if self.steps else self.start
        return Taken(last, torch.zeros_like(last), last, torch.zeros_like(last), False, {})


class Clip(NamedTuple):
    """What one rank saw of the clip before one call of an optimizer."""

    # "library", "policy" (of truestep's step), "hand", "nobody" or "unknown".
    by: str = "unknown"
    # What a library's clip was told.
    limit: float | None = None
    norm: float | None = None
    # The loss scale that the gradient still had.
    scale: float = 1.0
    # Whether there was also a clip between two backwards.
    early: bool = False
    backwards: int = 1


@dataclasses.dataclass
class Seen:
    """What one rank saw in one step."""

    rows: list[list[int]] | None = dataclasses.field(default_factory=list)
    random: bool = False
    skips: int = 0
    # Whether its model was given another's activations.
    is_later_stage: bool = False
    clips: list[Clip] = dataclasses.field(default_factory=list)
    # Of the gradients that it holds.
    squares: float = 0.0
    unclipped_squares: float = 0.0


class Backward(NamedTuple):
    # By parameter, the buckets of its own gradient.
    gradients: dict[str, torch.Tensor]
    calls: list[Call]
    # The names of the parts of its loss that show no targets.
    fused: list[str]
    # Why its gradient is not that of its rank's rows alone.
    obstacle: str
    # GradScaler's.
    scale: float
    # A checksum of what went into the model and the loss since the last call of an optimizer.
    inputs: int | None


class Call(NamedTuple):
    """A loss call, as the recorder describes it. `mass` is the sum of the weights that one backward handed it."""

    site: int
    line: str
    through: str
    reduction: str
    by_hand: bool
    targets: float
    sizes: list[int]
    value: float | None
    sequences: int
    number: int
    forward: int
    rows: int
    mass: float = 0.0
    labels: int | None = None
    joined: float | None = None
    scaled_by: str = ""


@dataclasses.dataclass
class Turn:
    """For an audit: one call of an optimizer on one rank, and what that rank did since the last call of any."""

    backwards: list[Backward]
    # Also those that no backward reached.
    calls: list[Call]
    in_backward: bool
    # By parameter: which of its steps this is, and what the clip multiplied its gradient by.
    steps: dict[str, int] = dataclasses.field(default_factory=dict)
    factors: dict[str, float] = dataclasses.field(default_factory=dict)
    clip: Clip = dataclasses.field(default_factory=Clip)


class Recording:
    def __init__(self, folder: Path, files: dict[Path, archive.RankFile], width: int) -> None:
        self.dtypes: set[str] = set()
        self.seen: dict[int, dict[int, Seen]] = collections.defaultdict(lambda: collections.defaultdict(Seen))
        self.turns: dict[int, list[Turn]] = {}
        parts: dict[object, list[Copy]] = collections.defaultdict(list)
        runs, keys, ranks = set(), set(), []
        for path, file in files.items():
            try:
                version = int(file.header["version"])
                run, key = (int(file.header[name]) if version > 1 else 0 for name in ("run", "key"))
                runs.add((int(file.header["world"]), int(file.header["steps"]), version, run))
                keys.add(key)
                ranks.append(int(file.header["rank"]))
                self.command = (names_in if version == 1 else str)(str(file.header["command"]))
                met: collections.Counter[object] = collections.Counter()
                for part in self._parts(ranks[-1], file, width):
                    met[kind := (part.names[0], part.shape, part.ranks)] += 1
                    parts[kind, met[kind]].append(part)
            except (LookupError, TypeError, ValueError, RuntimeError) as error:
                raise archive.damaged(path, error) from None
        (self.world, self.asked, self.version, _), *others = sorted(runs)
        # A mark of the key of the rows' checksums. None if the ranks ran on several machines, each with its own.
        self.key = keys.pop() if len(keys) == 1 else None
        if others or len(set(ranks)) < len(ranks):
            raise CheckError(
                f"{str(folder)!r} holds files of several recordings, or runs. Keep each in a folder of its own."
            )
        if len(ranks) < self.world:
            absent = next(rank for rank in range(self.world) if rank not in ranks)
            raise CheckError(
                f"{str(folder)!r} has only {len(ranks)} of {self.world} ranks: rank {absent} is missing. Either it "
                "took no optimizer step, or it ran on another machine, whose rank-*.zip files belong here too."
            )
        self.copies = [_joined(each) for each in parts.values()]
        self.steps = max((len(copy.steps) for copy in self.copies), default=0)
        self.dtypes |= {copy.dtype for copy in self.copies if copy.steps}

    def _parts(self, rank: int, file: archive.RankFile, width: int) -> list[Copy]:
        described: list[dict[str, Any]] = []
        parts: dict[int, Copy] = {}
        for frame, values in file.frames:
            if "backwards" in frame:
                self.turns.setdefault(rank, []).append(_turn(frame, values, width))
                continue
            described += frame["parts"]
            kinds = [0, 1, 2, 1] if file.header["version"] == 1 else [0, 1, 2, 3]
            sketches = narrowed(values.view(len(frame["entries"]), max(kinds) + 1, HEAD + frame["width"]), width)
            for (number, step, has_gradient, setting), four in zip(frame["entries"], sketches[:, kinds], strict=True):
                before, gradient, after, unclipped = four
                if number not in parts:
                    parts[number] = _part(described[number], rank, before)
                if watched := int(frame.get("watched", 0)):
                    parts[number].watched.setdefault(watched, []).append(before)
                if step:
                    part = parts[number]
                    part.start = part.start if part.steps else before
                    part.steps.append(
                        Taken(before, gradient, after, unclipped, has_gradient, dict(frame["settings"][setting]))
                    )
                    self.seen[step][rank].squares += float(gradient[SQUARES])
                    self.seen[step][rank].unclipped_squares += float(unclipped[SQUARES])
                if step and rank in self.turns:
                    turn, name = self.turns[rank][-1], parts[number].names[0]
                    turn.steps[name], turn.clip = int(step), Clip(**frame["seen"]["clip"])
                    if unclipped[SQUARES] > 0:
                        turn.factors[name] = math.sqrt(gradient[SQUARES] / unclipped[SQUARES])
            if frame["seen"] and frame["entries"]:
                self._note(self.seen[max(entry[1] for entry in frame["entries"])][rank], frame["seen"])
        return list(parts.values())

    def _note(self, seen: Seen, new: dict[str, Any]) -> None:
        self.dtypes |= set(map(str, new["dtypes"]))
        seen.rows = None if seen.rows is None or new["rows"] is None else seen.rows + new["rows"]
        seen.random |= bool(new["random"])
        seen.skips = max(seen.skips, int(new["skips"]))
        # Format 1 shows only whether the rows were integers, which have two checksums. Activations are not.
        seen.is_later_stage |= bool(new.get("stage", not new["rows"] or len(new["rows"][0]) == 1))
        seen.clips.append(Clip(**new.get("clip", {})))


def _turn(frame: dict[str, Any], values: torch.Tensor, width: int) -> Turn:
    counts = [len(each["names"]) for each in frame["backwards"]]
    sketches = narrowed(values.view(sum(counts), HEAD + frame["width"]), width)[:, HEAD:] if values.numel() else values
    backwards = []
    for each, own in zip(frame["backwards"], sketches.split(counts) if counts else (), strict=True):
        gradients, calls = dict(zip(each["names"], own, strict=True)), [Call(**call) for call in each["calls"]]
        backwards.append(Backward(gradients, calls, *(each[name] for name in Backward._fields[2:])))
    return Turn(backwards, [Call(**call) for call in frame["calls"]], bool(frame["in_backward"]))


def _part(described: dict[str, Any], rank: int, start: torch.Tensor) -> Copy:
    return Copy(
        names=[*map(str, described["names"])],
        shape=tuple(map(int, described["shape"])),
        ranks=tuple(map(int, described["ranks"])) or (rank,),
        dtype=str(described["dtype"]),
        stored=str(described["stored"]),
        elements=int(described["elements"]),
        start=start,
    )


def _sum(sketches: list[torch.Tensor]) -> torch.Tensor:
    stacked = torch.stack(sketches)
    total = stacked.sum(0)
    total[PEAK] = stacked[:, PEAK].max()
    return total


def _joined(parts: list[Copy]) -> Copy:
    first, elements = parts[0], sum(part.elements for part in parts)
    if elements not in (0, math.prod(first.shape)):
        raise CheckError(
            f"Ranks {list(first.ranks)} recorded {elements} of the {math.prod(first.shape)} elements of "
            f"{first.names[0]!r}. They do not all hold it under this name, or it is sharded in a way that is not known."
        )
    if len(parts) == 1:
        return first
    steps = []
    for step in range(1, max(len(part.steps) for part in parts) + 1):
        before, gradient, after, unclipped, has_gradient, settings = zip(*(p.at(step) for p in parts), strict=True)
        sums = _sum([*before]), _sum([*gradient]), _sum([*after]), _sum([*unclipped])
        steps.append(Taken(*sums, any(has_gradient), max(settings, key=len)))
    watched = {
        step: [_sum([*pieces]) for pieces in zip(*(part.watched[step] for part in parts), strict=True)]
        for step, sketches in first.watched.items()
        if all(len(part.watched.get(step, ())) == len(sketches) for part in parts)
    }
    start = _sum([part.start for part in parts])
    return dataclasses.replace(first, elements=elements, start=start, steps=steps, watched=watched)


def _files(folder: Path) -> dict[Path, archive.RankFile]:
    if not folder.exists():
        raise CheckError(f"There is no recording at {str(folder)!r}. Make one with `truestep record`.")
    paths = sorted(folder.glob("rank-*.zip"), key=lambda path: (len(path.name), path.name))
    if not paths:
        raise CheckError(
            f"{str(folder)!r} is not a truestep recording, which is a folder with a rank-N.zip for each rank. Make one "
            "with `truestep record`."
        )
    return {path: archive.read(path) for path in paths}


def read(*folders: Path) -> list[Recording]:
    """With sketches of one width."""
    files = [_files(folder) for folder in folders]
    width = min(file.width for each in files for file in each.values())
    recordings = [Recording(folder, each, width) for folder, each in zip(folders, files, strict=True)]
    for folder, recording in zip(folders, recordings, strict=True):
        if not recording.steps:
            raise CheckError(f"In {str(folder)!r} no optimizer stepped a parameter that requires a gradient.")
    return recordings
