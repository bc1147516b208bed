"""Spreading a Hugging Face model over the ranks. Parameters keep their names and shapes, so checkpoints carry over."""

from dataclasses import dataclass

import torch
from _job import rank, ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from truestep import Layout, Pipeline

NAMES = ("ddp", "fsdp", "hsdp", "tp", "pp")
LLAMA_STYLE = ("llama", "mistral", "qwen2", "qwen3")


@dataclass
class Placed:
    # What Step is given.
    model: nn.Module | Pipeline
    layout: Layout
    description: str
    # This rank's place among those that split the rows.
    data_rank: int = 0
    data_ranks: int = 1
    # Ranks that compute the same activations must draw the same dropout masks.
    random_stream: int = 0


def check(config, name, length):
    """Raise unless a model with this config can take rows of `length` and be laid out as `name`."""
    if length > (positions := getattr(config, "max_position_embeddings", length)):
        raise ValueError(f"The model has {positions} positions. Lower --length from {length}.")
    if ranks() == 1:
        return
    if name == "hsdp" and ranks() % 2:
        raise ValueError(f"--layout hsdp makes two replicas, so it needs an even number of ranks, not {ranks()}.")
    if name in ("tp", "pp") and config.model_type not in ("gpt2", *LLAMA_STYLE):
        raise ValueError(
            f"--layout {name} knows how to cut gpt2, {', '.join(LLAMA_STYLE)} models, but this one is "
            f"{config.model_type}. Use ddp, fsdp or hsdp."
        )
    if name == "pp" and config.num_hidden_layers < ranks():
        raise ValueError(f"--layout pp cannot make {ranks()} stages of {config.num_hidden_layers} layers.")
    sizes = ("n_embd", "n_inner") if config.model_type == "gpt2" else ("num_key_value_heads", "intermediate_size")
    for size in sizes if name == "tp" else ():
        if (getattr(config, size) or 0) % ranks():
            raise ValueError(f"--layout tp cannot split {size}={getattr(config, size)} evenly over {ranks()} ranks.")


def lay_out(model, name, device):
    """Changes `model` in place to this rank's part of it."""
    if ranks() == 1:
        return Placed(model.to(device), Layout(model), f"one process on {device.type}")
    description = f"{name} over {ranks()} ranks on {device.type}"
    shape, names = ((2, ranks() // 2), ("replicas", "shards")) if name == "hsdp" else ((ranks(),), (name,))
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=names)
    if name == "tp":
        partial = _split_tensors(model, mesh)
        return Placed(model.to(device), Layout(model, partial=partial), description)
    if name == "pp":
        tied = _keep_one_stage(model)
        pipe = Pipeline(model.to(device), group=mesh, inputs=lambda microbatch: microbatch["tokens"])
        return Placed(pipe, Layout(pipe, tied=tied), description, random_stream=rank())
    if name == "ddp":
        model = DistributedDataParallel(model.to(device))
    else:
        for block in _blocks(model):
            fully_shard(block, mesh=mesh)
        fully_shard(model, mesh=mesh)
    return Placed(model, Layout(model), description, rank(), ranks(), rank())


def _blocks(model):
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return max(lists, key=lambda blocks: sum(param.numel() for param in blocks.parameters()), default=[])


def _split_tensors(model, mesh):
    """Tensor parallel in the blocks' matrices. Returns the plain weights of which a rank sees part of the gradient."""
    for block in _blocks(model):
        if model.config.model_type == "gpt2":
            # Query, key and value lie side by side in one matrix, so a rank's columns are not whole heads.
            _split_conv(block.attn.c_attn, mesh, 1, takes=Replicate(), gives=Replicate())
            _split_conv(block.attn.c_proj, mesh, 0, takes=Replicate(), gives=Replicate())
            _split_conv(block.mlp.c_fc, mesh, 1, takes=Replicate(), gives=Shard(2))
            _split_conv(block.mlp.c_proj, mesh, 0, takes=Shard(2), gives=Replicate())
        else:
            columns = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
            plan = {name: ColwiseParallel() for name in columns}
            plan |= {name: RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
            parallelize_module(block, mesh, plan)
    return {"*.self_attn.[qk]_norm.weight": mesh} if model.config.model_type == "qwen3" else None


def _split_conv(conv, mesh, dim, *, takes, gives):
    """GPT-2's linear layers store their weights transposed, which torch's parallel styles do not know."""

    def split(_, module, mesh):
        for name, placement in {"weight": Shard(dim), "bias": Shard(0) if dim else Replicate()}.items():
            setattr(module, name, nn.Parameter(distribute_tensor(getattr(module, name).detach(), mesh, [placement])))

    def enter(_, inputs, mesh):
        spread = DTensor.from_local(inputs[0], mesh, [takes])
        return spread.redistribute(placements=[Replicate() if dim else Shard(2)])

    distribute_module(conv, mesh, split, enter, lambda _, output, __: output.redistribute(mesh, [gives]).to_local())


class _PassOn(nn.Module):
    """Stands for a layer of another stage."""

    def forward(self, hidden, *_, **__):
        return hidden


class _NoPositions(nn.Module):
    def forward(self, positions):
        return torch.zeros((), device=positions.device)


def _keep_one_stage(model):
    """Take out the layers of the other stages. Returns the weights that are tied across stages."""
    body, gpt2, blocks = model.base_model, model.config.model_type == "gpt2", _blocks(model)
    first, last = rank() == 0, rank() == ranks() - 1
    embedding, norm = ("wte", "ln_f") if gpt2 else ("embed_tokens", "norm")
    tied = model.lm_head.weight is model.get_input_embeddings().weight
    for index in range(len(blocks)):
        if index * ranks() // len(blocks) != rank():
            blocks[index] = _PassOn()
    if not first and not (last and tied):  # A tied weight stays under both its names, as in the other layouts.
        setattr(body, embedding, _PassOn())
    if not first and gpt2:
        body.wpe, body.drop = _NoPositions(), _PassOn()
    if not last:
        setattr(body, norm, _PassOn())
        model.lm_head = _PassOn()
        model.register_forward_hook(lambda _, __, output: output.logits)
    keyword = "input_ids" if first else "inputs_embeds"
    model.register_forward_pre_hook(lambda _, args, __: ((), {keyword: args[0], "use_cache": False}), with_kwargs=True)
    return [(f"0:{model.base_model_prefix}.{embedding}.weight", "lm_head.weight")] if tied else []
