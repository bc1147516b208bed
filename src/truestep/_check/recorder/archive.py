"""A recording on disk: a folder with a zip file for each rank, of JSON and little-endian float64 values.

header.json   the format and its version, the rank, the world size, the steps asked for, the command's names,
              and marks of the run and of the key of the rows' checksums
N.json        one call of an optimizer: parts not described before, who took which step, and the evidence
N.f64         for each entry of N.json, four sketches: weights before, gradient, weights after, gradient before the clip

A frame with a step under "watched" has only the weights, before that step, of parts that the rank does not train.
In an audit's recording each call's frame follows one with "backwards": the loss calls, and for each backward a sketch
of its own gradient of each parameter that it names.
Format 1 has no marks and no fourth sketch, and its checksums have no key.
"""

from __future__ import annotations

import array
import dataclasses
import json
import sys
import zipfile
import zlib
from pathlib import Path
from typing import Any

import torch

from .errors import CheckError

FORMAT, VERSION = "truestep recording", 2
SKETCHES = 4
_LARGEST = 2**30


def path_of(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}.zip"


def _little_endian(values: array.array[float]) -> array.array[float]:
    if sys.byteorder == "big":
        values.byteswap()
    return values


class Writer:
    """Whatever has been appended is a complete file, so the process may be killed between two steps."""

    def __init__(self, path: Path, header: dict[str, Any]) -> None:
        self.path, self._frames = path, 0
        with zipfile.ZipFile(path, "x") as file:
            file.writestr("header.json", json.dumps({"format": FORMAT, "version": VERSION, **header}))

    def append(self, frame: dict[str, Any], sketches: list[torch.Tensor]) -> None:
        values = array.array("d")
        for sketch in sketches:
            values.extend(sketch.tolist())
        with zipfile.ZipFile(self.path, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as file:
            file.writestr(f"{self._frames}.json", json.dumps(frame))
            file.writestr(f"{self._frames}.f64", _little_endian(values).tobytes())
        self._frames += 1


@dataclasses.dataclass
class RankFile:
    header: dict[str, Any]
    frames: list[tuple[dict[str, Any], torch.Tensor]]
    # Of its narrowest sketches.
    width: int


def read(path: Path) -> RankFile:
    try:
        with zipfile.ZipFile(path) as file:
            if sum(member.file_size for member in file.infolist()) > _LARGEST:
                raise ValueError("it is too large to be one")
            header = json.loads(file.read("header.json"))
            if header["format"] != FORMAT:
                raise ValueError("its header names another format")
            if header["version"] not in (1, VERSION):
                raise CheckError(
                    f"{str(path)!r} has recording format {header['version']!r}, and this truestep reads formats "
                    f"1 to {VERSION}. Upgrade truestep."
                )
            frames = [_frame(file, index) for index in range(len(file.infolist()) // 2)]
            if not any(frame.get("seen") for frame, _ in frames):
                raise ValueError("it holds no step")
            return RankFile(header, frames, min(int(frame["width"]) for frame, _ in frames))
    except CheckError:
        raise
    except (
        OSError,
        AttributeError,
        EOFError,
        LookupError,
        TypeError,
        ValueError,
        RuntimeError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise damaged(path, error) from None


def _frame(file: zipfile.ZipFile, index: int) -> tuple[dict[str, Any], torch.Tensor]:
    frame = json.loads(file.read(f"{index}.json"))
    values = _little_endian(array.array("d", file.read(f"{index}.f64")))
    if not values:
        return frame, torch.zeros(0, dtype=torch.float64, device="cpu")
    return frame, torch.frombuffer(values, dtype=torch.float64)


def damaged(path: Path, error: Exception) -> CheckError:
    return CheckError(
        f"{str(path)!r} is cut off, damaged or not a truestep recording ({type(error).__name__}: {error}). Copy it "
        "again, or record it again."
    )
