"""Tiny Transformers models, their oracle, and what it takes to run the frameworks' GPU paths on a CPU."""

import contextlib
import os
from unittest import mock

import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState, PartialState
from accelerate.utils import DistributedType
from torch.nn.functional import cross_entropy, pad

from harness.device import DEVICE, ON_GPU, launcher_variables
from harness.oracle import Oracle, whole_weights

VOCABULARY = 24
SIZES = {
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "llama": {"intermediate_size": 24, "num_key_value_heads": 2, "head_dim": 8},
    "bert": {"intermediate_size": 24, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    "bart": {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 24, "encoder_ffn_dim": 24}
    | {"dropout": 0.0, "forced_eos_token_id": None},
}
SIZES["gpt2"] = dict.fromkeys(SIZES["gpt2"], 0.0)


@contextlib.contextmanager
def as_under_torchrun():
    names = launcher_variables() | {"ACCELERATE_USE_CPU": str(not ON_GPU)}
    # The group exists already, so nothing listens on this port.
    with mock.patch.dict(os.environ, names | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}):
        forget_accelerator()
        torch.set_num_threads(1)
        yield


def forget_accelerator():
    AcceleratorState._reset_state(True)
    GradientState._reset_state()


@contextlib.contextmanager
def accelerate_as_on_gpus():
    """On a CPU, Accelerate silently leaves out FSDP and fp16. This puts back the state that it has on GPUs.

    On either, the loss scale starts low and grows soon.
    """
    make_state, make_accelerator = AcceleratorState.__init__, Accelerator.__init__

    def state(self, *args, fsdp_plugin=None, **kwargs):
        make_state(self, *args, **kwargs)
        if fsdp_plugin is not None:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState().distributed_type = DistributedType.FSDP
            if self.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(self.mixed_precision)

    def accelerator(self, *args, **kwargs):
        make_accelerator(self, *args, **kwargs)
        if self.mixed_precision == "fp16":
            self.native_amp, self.scaler = True, torch.amp.GradScaler(DEVICE.type, init_scale=256.0, growth_interval=2)

    with (
        mock.patch.object(AcceleratorState, "__init__", make_state if ON_GPU else state),
        mock.patch.object(Accelerator, "__init__", accelerator),
        mock.patch.dict(os.environ),
    ):
        forget_accelerator()
        yield


def make_model(kind="gpt2", head=transformers.AutoModelForCausalLM, **options):
    options |= {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 16}
    options |= {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1, **SIZES[kind]}
    torch.manual_seed(0)
    return shaken(head.from_config(transformers.AutoConfig.for_model(kind, **options)))


@torch.no_grad()
def shaken(model):
    """No weight stays at zero, where it would hide the gradients of others."""
    for param in model.parameters():
        param.add_(torch.randn_like(param), alpha=0.1)
    return model


def make_rows(count):
    """Of 2 to 9 tokens. Every third has a prompt that is not learnt, and one has nothing to learn."""
    generator, rows = torch.Generator().manual_seed(0), []
    for index in range(count):
        tokens = torch.randint(2, VOCABULARY, (2 + index * 5 % 8,), generator=generator)
        hidden = len(tokens) if index == 3 else len(tokens) // 2 * (index % 3 == 0)
        rows.append({"input_ids": tokens, "labels": tokens.masked_fill(torch.arange(len(tokens)) < hidden, -100)})
    return rows


def collate(rows):
    def padded(name, value):
        return torch.nn.utils.rnn.pad_sequence([row[name] for row in rows], batch_first=True, padding_value=value)

    tokens = padded("input_ids", 0)
    labels = padded("labels", -100) if rows[0]["labels"].ndim else torch.stack([row["labels"] for row in rows])
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long(), "labels": labels}


def shifted(labels):
    return pad(labels[:, 1:], (0, 1), value=-100)


def summed(model, batch, targets=shifted, **options):
    """For the oracle: the model's logits, and none of Transformers' loss."""
    labels = targets(batch["labels"]).flatten()
    logits = model(**batch).logits.flatten(0, -2)
    return cross_entropy(logits, labels, reduction="sum", **options), (labels != -100).sum()


def sgd(params):
    return torch.optim.SGD(params, lr=0.1, momentum=0.5)


def oracle_of(model, clip=0.5, loss=summed):
    return Oracle(model, sgd, clip, loss)


def weights_of(model):
    return whole_weights(getattr(model, "module", model))


def assert_equal(first, second):
    assert first.keys() == second.keys()
    assert all(torch.equal(first[name], second[name]) for name in first)
