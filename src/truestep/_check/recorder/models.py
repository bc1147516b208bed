"""Finding a script's parameters from the outside, under their unwrapped names, whatever has sharded them."""

from __future__ import annotations

import gc
import itertools
import sys
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from . import deepspeed
from .errors import require
from .part import Part

_WRAPPED = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod")
# Wrappers that keep the model under a name which a model of one's own might use too.
_WRAPPERS = {"DistributedDataParallel": "module", "DataParallel": "module", "DeepSpeedEngine": "module"}
_WRAPPERS |= {"_FabricModule": "_forward_module"}
# By class: the private names of its instances that a rename would hide. The others are plain reads, which fail loudly.
_PRIVATE = {
    "ActivationWrapper": ["_checkpoint_wrapped_module"],
    "FullyShardedDataParallel": ["_fsdp_wrapped_module", "_handle"],
    "OptimizedModule": ["_orig_mod"],
    "_FabricModule": ["_forward_module"],
}

# The prefixes of each module, by its id.
Names = dict[int, list[str]]


class Models:
    """Every part of each model of which `held` has a tensor. `known` are modules that the collector may not list."""

    def __init__(self, optimizer: object, held: list[torch.Tensor], known: Iterable[nn.Module]) -> None:
        modules, self.optimizers, wrappers = living()
        modules = list({id(module): module for module in (*modules, *known)}.values())
        masters = [pair for wrapper in wrappers for pair in deepspeed.masters(wrapper, optimizer)]
        # DeepSpeed shows its optimizer one buffer at a time.
        self.hidden = [part for _, part in masters if part is not None]
        trained = [*held, *(param for param, _ in masters)]
        self.parts: list[Part] = []
        # By the id of a tensor that a backward may reach, the names of the parameters in it.
        self.leaves: Names = {}
        roots = _roots(modules, {id(tensor): position for position, tensor in enumerate(trained)})
        names = _names(roots)
        inside = {id(module): module for root in roots for _, module in _walk(root)}.values()
        _require_private_names(inside)
        params = self._add_flat_parts(inside, names)
        for param, part in masters:
            if part is not None:
                part.names = params.get(id(param), (param, [f"parameter {len(self.parts)}"]))[1]
                self.parts.append(part)
        mastered = {id(param) for param, _ in masters}
        # What DeepSpeed's model computes with.
        self.working_copies = [part for key in mastered & params.keys() for part in _working_copies(*params[key])]
        self.engine = next((wrapper for wrapper in wrappers if deepspeed.wraps(wrapper, optimizer)), None)
        self.parts += [_part(*params[key]) for key in params if key not in mastered and _has_values(params[key][0])]
        placed = {id(part.holder) for part in self.parts}
        loose = [(position, tensor) for position, tensor in enumerate(held) if id(tensor) not in placed]
        # FSDP1 leaves empty tensors on a rank, and DeepSpeed's buffer there may be all padding.
        self.parts += [
            _part(tensor, [f"parameter {position}"]) for position, tensor in loose if tensor.numel() and not masters
        ]
        self.modules = list(inside)
        self.leaves |= {key: own[:1] for key, (_, own) in params.items()}
        self.leaves |= {id(part.holder): part.names[:1] for part in self.parts if id(part.holder) not in self.leaves}
        self.dtypes = {dtype for module in inside for dtype in _policy_dtypes(module)}

    def _add_flat_parts(self, modules: Collection[Any], names: Names) -> dict[int, tuple[torch.Tensor, list[str]]]:
        """Take what FSDP1 manages. Returns the other parameters with their names."""
        handles = [module._handle for module in modules if "FullyShardedDataParallel" in _kinds(module)]
        flats, flattened = set(), set()
        for handle in filter(None, handles):
            self.parts += _flat_parts(handle, names)
            flat = handle.flat_param
            flats.add(id(flat))
            self.leaves[id(flat)] = [_named(names, info.module, info.param_name)[0] for info in flat._param_infos]
            flattened |= {
                (id(info.module), info.param_name) for info in (*flat._param_infos, *flat._shared_param_infos)
            }
        params: dict[int, tuple[torch.Tensor, list[str]]] = {}
        for module in modules:
            for name, param in _own(module):
                if id(param) not in flats and (id(module), name) not in flattened:
                    params.setdefault(id(param), (param, []))[1].extend(_named(names, module, name))
        return params


def _kinds(module: nn.Module) -> set[str]:
    return {kind.__name__ for kind in type(module).__mro__}


def _require_private_names(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        for kind in (kind for kind in type(module).__mro__ if kind.__name__ in _PRIVATE):
            for name in _PRIVATE[kind.__name__]:
                require(module, name, kind.__module__.partition(".")[0])


def living() -> tuple[list[nn.Module], list[torch.optim.Optimizer], list[Any]]:
    # isinstance would ask every lazy proxy in the process for its class.
    objects = gc.get_objects()
    types = set(map(type, objects))
    modules = {kind for kind in types if issubclass(kind, nn.Module)}
    optimizers = {kind for kind in types if issubclass(kind, torch.optim.Optimizer)}
    wrappers = set(filter(deepspeed.is_wrapper, types))
    wanted = modules | optimizers | wrappers
    found = [each for each in objects if type(each) in wanted]
    return (
        [each for each in found if type(each) in modules and "_modules" in vars(each)],
        [each for each in found if type(each) in optimizers and "param_groups" in vars(each)],
        [each for each in found if type(each) in wrappers],
    )


def _own(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    return [(name, param) for name, param in module._parameters.items() if param is not None]


def _walk(module: nn.Module, prefix: str = "", above: tuple[int, ...] = ()) -> Iterator[tuple[str, nn.Module]]:
    yield prefix, module
    inner = set(map(_WRAPPERS.get, _kinds(module)))
    for name, child in module._modules.items():
        if child is not None and id(child) not in above:
            wraps = name in _WRAPPED or name in inner
            yield from _walk(child, prefix if wraps else f"{prefix}{name}.", (*above, id(module)))


def _roots(modules: list[nn.Module], positions: dict[int, int]) -> list[nn.Module]:
    """The outermost modules with a trained tensor, in an order that is the same on every rank."""
    children = {id(child) for module in modules for child in module._modules.values()}
    ranked = []
    for root in (module for module in modules if id(module) not in children):
        params = {id(param) for _, module in _walk(root) for _, param in _own(module)}
        if found := [positions[param] for param in params if param in positions]:
            ranked.append((-len(params), min(found), type(root).__name__, root))
    return [entry[-1] for entry in sorted(ranked, key=lambda entry: entry[:-1])]


def _names(roots: list[nn.Module]) -> Names:
    """A later root whose names are taken gets its number in front."""
    names: Names = {}
    taken: set[str] = set()
    for number, root in enumerate(roots):
        fresh = [(prefix, module) for prefix, module in _walk(root) if id(module) not in names]
        own = {prefix for prefix, module in fresh if has_weights(module)}
        label = f"{number}:" if own & taken else ""
        taken |= own
        for prefix, module in fresh:
            names.setdefault(id(module), []).append(label + prefix)
    return names


def _named(names: Names, module: nn.Module, name: str) -> list[str]:
    return [prefix + name for prefix in names[id(module)]]


def has_weights(module: nn.Module) -> bool:
    # FSDP1 leaves plain attributes where the parameters were.
    return bool(module._parameters) or isinstance(vars(module).get("weight"), torch.Tensor)


def _has_values(param: torch.Tensor) -> bool:
    return (param.is_floating_point() or param.is_complex()) and not (param.is_meta or nn.parameter.is_lazy(param))


def _flat_parts(handle: Any, names: Names) -> Iterator[Part]:
    flat = handle.flat_param
    ranks = tuple(sorted(dist.get_process_group_ranks(handle.process_group))) if handle.uses_sharded_strategy else ()
    for index, (info, shard) in enumerate(zip(flat._param_infos, flat._shard_param_infos, strict=True)):
        if not shard.in_shard:
            continue
        own = _named(names, info.module, info.param_name)
        for tied in flat._shared_param_infos:
            if tied.prim_module is info.module and tied.prim_param_name == info.param_name:
                own += _named(names, tied.module, tied.param_name)
        holder = flat._params[index] if handle._use_orig_params else flat
        start = 0 if handle._use_orig_params else shard.offset_in_shard
        window = slice(start, start + shard.numel_in_shard)
        yield Part(own, tuple(flat._shapes[index]), holder, flat.dtype, ranks, window, shard.intra_param_start_idx)


def pieces_of(leaf: Any) -> list[tuple[int | None, tuple[int, ...]]]:
    """The shape of each parameter in a leaf's gradient, and its start there if FSDP1 has flattened them."""
    if "_param_infos" not in vars(leaf):
        return [(None, tuple(vars(leaf).get("ds_shape", leaf.shape)))]
    starts = itertools.accumulate(leaf._numels_with_padding, initial=0)
    kept = [start for start, is_padding in zip(starts, leaf._is_padding_mask, strict=False) if not is_padding]
    return [(start, tuple(shape)) for start, shape in zip(kept, leaf._shapes, strict=True)]


def gathered_leaves(modules: Iterable[Any], leaves: Names) -> Names:
    """`leaves` with the whole parameters that FSDP2 computes with. It makes each when it first needs it."""
    found = dict(leaves)
    for state in (module._get_fsdp_state() for module in modules if "FSDPModule" in _kinds(module)):
        groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        for param in (param for group in filter(None, groups) for param in group.fsdp_params):
            if "_unsharded_param" in vars(param) and id(param.sharded_param) in leaves:
                found[id(param._unsharded_param)] = leaves[id(param.sharded_param)]
    return found


def is_dtensor(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def _part(param: Any, names: list[str]) -> Part:
    if hasattr(param, "ds_tensor"):
        part = deepspeed.partition(param, param.ds_tensor, 0)
        part.names = names
        return part
    part = Part(names, tuple(param.shape), param, param.dtype)
    if is_dtensor(param):
        _place(part, param)
    return part


def _working_copies(param: Any, names: list[str]) -> list[Part]:
    """Stage 3 keeps a small parameter whole, beside its partition."""
    part = _part(param, names)
    is_gathered = part.holder is not param and param.numel()
    return [part, Part(names, part.shape, param, param.dtype)] if is_gathered else [part]


def _place(part: Part, param: Any) -> None:
    mesh, coordinate = param.device_mesh, param.device_mesh.get_coordinate()
    if coordinate is None:
        part.window = slice(0, 0)
        return
    indices = [torch.arange(size, device="cpu") for size in param.shape]
    along: list[int | slice] = list(coordinate)
    for axis, placement in enumerate(param.placements):
        if placement.is_replicate() or placement.is_partial():
            continue
        along[axis] = slice(None)
        # torch cuts the indices as it cut the values, strided and uneven shards included.
        line = indices[placement.dim].view([-1 if dim == placement.dim else 1 for dim in range(param.dim())])
        pieces, _ = placement._split_tensor(line, mesh.size(axis), with_padding=False)
        indices[placement.dim] = pieces[coordinate[axis]].flatten()
    part.ranks = tuple(sorted(mesh.mesh[tuple(along)].flatten().tolist()))
    part.place = indices


def values(part: Part, tensor: Any) -> torch.Tensor:
    """The part's values in its holder, or in its holder's gradient."""
    tensor = tensor.detach()
    if is_dtensor(tensor):
        holder: Any = part.holder
        if tensor.placements != holder.placements and tensor.device_mesh.get_coordinate() is not None:
            # The one collective of the recorder. The optimizer is about to make the same one.
            tensor = tensor.redistribute(placements=holder.placements)
    tensor = local(tensor)
    tensor = tensor.to_dense() if tensor.is_sparse else tensor
    found: torch.Tensor = tensor if part.window is None else tensor.reshape(-1)[part.window]
    return found


def local(tensor: Any) -> torch.Tensor:
    if is_dtensor(tensor):
        tensor = tensor._local_tensor
        tensor = tensor if type(tensor) is torch.Tensor or not hasattr(tensor, "wait") else tensor.wait()
    found: torch.Tensor = tensor.detach()
    return found


def _policy_dtypes(module: Any) -> list[torch.dtype]:
    """What a wrapper computes or reduces in."""
    kinds = _kinds(module)
    if "DistributedDataParallel" in kinds:
        hooks = " ".join(getattr(hook, "__name__", "") for hook, _ in module._comm_hooks)
        return [dtype for word, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16)) if word in hooks]
    if "DeepSpeedEngine" in kinds:
        return [module.communication_data_type]
    policy = module._get_fsdp_state()._mp_policy if "FSDPModule" in kinds else None
    policy = module.mixed_precision if "FullyShardedDataParallel" in kinds else policy
    return [] if policy is None else [dtype for dtype in (policy.param_dtype, policy.reduce_dtype) if dtype is not None]
