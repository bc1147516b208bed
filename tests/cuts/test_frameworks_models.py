"""Transformers' models are cut where that is harmless, and only there."""

import pytest
import torch
from scarcity import Memory

from truestep import Mean, Step

transformers = pytest.importorskip("transformers")
SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


def size_taken(model, batch, *, bf16=False, steps=1):
    memory = Memory(4)

    def loss_fn(microbatch):
        memory.take(rows := len(microbatch["labels"]))
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            loss = model(**microbatch).loss
        return Mean(loss * rows, rows)

    step = Step(model.train(), torch.optim.SGD(model.parameters(), lr=1e-4))
    (size,) = {step(loss_fn, batch).microbatch for _ in range(steps)}
    return size


def tokens(vocabulary=32, length=12):
    ids = torch.randint(3, vocabulary, (8, length), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "labels": ids}


@pytest.mark.parametrize(("balanced", "bf16"), [(False, False), (False, True), (True, False)])
@pytest.mark.parametrize("kind", ["Mixtral", pytest.param("Qwen3Moe", marks=pytest.mark.slow)])
def test_experts_are_cut_unless_they_have_a_router_loss(kind, balanced, bf16):
    experts = {"num_local_experts": 4, "router_jitter_noise": 0.01}
    experts = experts if kind == "Mixtral" else {"num_experts": 4, "moe_intermediate_size": 16}
    config = getattr(transformers, f"{kind}Config")(
        **SMALL, **experts, vocab_size=32, num_key_value_heads=2, num_experts_per_tok=2, output_router_logits=balanced
    )
    torch.manual_seed(0)
    assert size_taken(getattr(transformers, f"{kind}ForCausalLM")(config), tokens(), bf16=bf16) == (
        8 if balanced else 4
    )


def test_spec_augment_is_no_alarm():
    convolutions = {
        "conv_dim": (8, 8),
        "conv_stride": (4, 4),
        "conv_kernel": (4, 4),
        "num_conv_pos_embedding_groups": 2,
    }
    config = transformers.Wav2Vec2Config(
        **SMALL, **convolutions, vocab_size=32, mask_time_prob=0.3, mask_time_length=3, ctc_loss_reduction="mean"
    )
    torch.manual_seed(0)
    batch = {"input_values": torch.randn(8, 800), "labels": tokens(length=5)["labels"]}
    assert size_taken(transformers.Wav2Vec2ForCTC(config), batch, steps=2) == 4


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "autocast", "bf16 weights"])
def test_a_pretrained_model_is_no_alarm(precision):
    dtype = torch.bfloat16 if precision == "bf16 weights" else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=dtype)
    assert size_taken(model, tokens(5000, length=4), bf16=precision == "autocast") == 4
