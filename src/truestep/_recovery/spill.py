"""Moving the tensors that autograd has saved out of the way until the backward needs them.

A storage moves once nothing but autograd holds it. Only then does moving it free memory, and from then on nobody can
change it. So weights, buffers and the batch stay where they are.
"""

from __future__ import annotations

import contextlib
import functools
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.distributed.tensor import DTensor

from truestep._recovery.spill_room import CannotSpill, Room
from truestep._torch import dtensor
from truestep._torch.dynamo import eager

# Storages that others still hold are looked at again and again, but on average no more than this many for each save.
_LOOKS = 64
_AUTOGRAD: Any = torch._C._autograd
NO_HOOKS = "Saved tensors were not spilled, as the hooks for that are in other use or switched off."


def is_possible() -> bool:
    """Not under hooks of the user's, which ours would displace, nor where they are switched off."""
    return _AUTOGRAD._saved_tensors_hooks_is_enabled() and _top_hooks() is None


def is_under_other_hooks() -> bool:
    """Such as a checkpoint's."""
    return (hooks := _top_hooks()) is not None and hooks[1] is not _unpack


def _top_hooks() -> Any:
    return _AUTOGRAD._top_saved_tensors_default_hooks(True)


def peek(saved: Any) -> torch.Tensor | None:
    """A node's `_raw_saved_` tensor. None if other hooks have it, as fetching that may work only once."""
    hook = saved.unpack_hook
    tensor: torch.Tensor | None = _unpack(saved.data) if hook is _unpack else None if hook else saved.data
    return tensor


class Spill:
    """For the saved tensors of one microbatch."""

    def __init__(self) -> None:
        self.moved = 0
        self._room = Room()
        self._waiting: weakref.WeakValueDictionary[int, _Storage] = weakref.WeakValueDictionary()
        self._saves_since_look = 0

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """Around a forward."""
        if is_under_other_hooks():  # A microbatch's context has set them.
            raise CannotSpill(NO_HOOKS)
        try:
            with saved_tensors_hooks(self._pack, _unpack):
                yield
        except RuntimeError as error:
            raised_in = traceback.extract_tb(error.__traceback__)[-1].name
            if raised_in == "disable_saved_tensors_hooks" or "support saved tensor hooks" in str(error):
                raise CannotSpill(f"Saved tensors cannot be spilled: {error}") from None
            raise
        self._move_what_is_free()

    @eager
    def _pack(self, tensor: torch.Tensor) -> _Saved:
        self._saves_since_look += 1
        if self._saves_since_look * _LOOKS >= len(self._waiting):
            self._move_what_is_free()
        saved = _Saved(tensor)
        if _may_move(tensor, saved.tensor):
            memory = _values_of(saved.tensor).untyped_storage()
            saved.storage = self._waiting.setdefault(memory._cdata, _Storage(memory))
            saved.storage.users.add(saved)
        return saved

    def _move_what_is_free(self) -> None:
        self._saves_since_look = 0
        for key, storage in list(self._waiting.items()):
            if storage.is_free():
                del self._waiting[key]
                self.moved += storage.move(self._room)


class _Storage:
    """The memory behind some saved tensors."""

    def __init__(self, memory: torch.UntypedStorage) -> None:
        self.users: weakref.WeakSet[_Saved] = weakref.WeakSet()
        self._memory: torch.UntypedStorage | None = memory
        self._stream = None if memory.device.type == "cpu" else torch.accelerator.current_stream(memory.device)
        self._fetched: Callable[[], torch.UntypedStorage | None] = lambda: None

    def is_free(self) -> bool:
        assert self._memory is not None
        return _holders(self._memory) == _holders_of_unused() + len(self.users)

    def move(self, room: Room) -> int:
        """Returns its size in bytes."""
        memory = self._memory
        assert memory is not None
        if self._stream is not None:
            self._stream.synchronize()
        self._read = room.put(memory)
        for user in self.users:
            user.let_go()
        self._memory = None
        return memory.nbytes()

    def fetch(self) -> torch.UntypedStorage:
        """It stays in memory only while a node is using it."""
        if (memory := self._fetched()) is None:
            memory = self._read()
            self._fetched = weakref.ref(memory)
        return memory


class _Saved:
    """What autograd keeps in place of a tensor. With hooks it no longer checks for changes, so this does."""

    def __init__(self, tensor: torch.Tensor) -> None:
        # ZeRO 3 and FSDP1 exchange the memory behind a weight. An output would hold its node, which holds this.
        is_safe_to_hold = _is_weight(tensor) or (tensor.grad_fn is None and not tensor.ndim)
        self.tensor = tensor if is_safe_to_hold else tensor.detach()
        self.storage: _Storage | None = None
        self._version = tensor._version
        self._view: tuple[int, torch.Size, tuple[int, ...]] | None = None

    def let_go(self) -> None:
        values = _values_of(self.tensor)
        self._view, self._dtype = (int(values.storage_offset()), values.shape, values.stride()), values.dtype
        self._wrap = _wrapper_of(self.tensor)
        self._last_version = self.tensor._version
        del self.tensor

    def unpack(self) -> torch.Tensor:
        if self.storage is None or self._view is None:
            tensor, version = self.tensor, self.tensor._version
        else:
            memory, version = self.storage.fetch(), self._last_version
            tensor = self._wrap(torch.empty(0, dtype=self._dtype, device=memory.device).set_(memory, *self._view))
        if version != self._version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: a "
                f"{tensor.dtype} tensor is at version {version}, but was saved at {self._version}. Change a clone."
            )
        # A tensor of its own shows that the storage is in use.
        return tensor.detach() if self.storage is not None and self._view is None else tensor


@eager
def _unpack(saved: _Saved) -> torch.Tensor:
    return saved.unpack()


def _values_of(tensor: Any) -> torch.Tensor:
    return cast(torch.Tensor, tensor._values) if tensor.layout == torch.jagged else dtensor.local(tensor)


def _wrapper_of(tensor: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    """Makes a tensor like this one from a copy of its values, and does not hold those."""
    if isinstance(tensor, DTensor):
        return functools.partial(DTensor, spec=tensor._spec, requires_grad=False)
    if tensor.layout != torch.jagged:
        return lambda values: values
    (names, notes), unflatten = tensor.__tensor_flatten__(), type(tensor).__tensor_unflatten__
    others, shape = {name: getattr(tensor, name) for name in names if name != "_values"}, tensor.shape
    return lambda values: unflatten(others | {"_values": values}, notes, shape, None)


def _is_weight(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)


def _may_move(tensor: torch.Tensor, alias: torch.Tensor) -> bool:
    if alias is tensor or not tensor.ndim or _is_cast_of_weight(tensor):
        return False
    values = _values_of(alias)
    is_plain = type(values) is torch.Tensor and dtensor.has_memory(values) and not values.is_quantized
    is_marked = values.is_conj() or values.is_neg() or values.is_meta or values._is_zerotensor()
    return is_plain and not is_marked and values.numel() > 0 and values is not _values_of(tensor)


def _is_cast_of_weight(tensor: torch.Tensor) -> bool:
    """Autocast keeps those until the forward ends."""
    node = (tensor if tensor._base is None else tensor._base).grad_fn
    source = node.next_functions[0][0] if node is not None and node.name() == "ToCopyBackward0" else None
    return isinstance(getattr(source, "variable", None), nn.Parameter)


def _holders(memory: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(memory._cdata)


@functools.cache
def _holders_of_unused() -> int:
    return _holders(torch.UntypedStorage(1, device="cpu"))
