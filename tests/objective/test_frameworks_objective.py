"""An objective under ZeRO, and the balance loss that `causal_lm_loss` carries."""

import functools
import importlib.util
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from objective_cases import Encoder, Whole, take
from torch.distributed.fsdp import fully_shard

from harness.faults import Fault
from harness.model import make_batch
from harness.oracle import Oracle, sgd, whole_weights
from harness.ranks import run
from truestep import Cat, Sequences, Step

sys.path.append(str(Path(__file__).parents[1] / "deepspeed_engine"))
needs_deepspeed = pytest.mark.skipif(importlib.util.find_spec("deepspeed") is None, reason="needs DeepSpeed")
needs_accelerate = pytest.mark.skipif(importlib.util.find_spec("accelerate") is None, reason="needs Accelerate")


def under_zero(stages):
    from deepspeed_cases import initialize, share, weights_of

    for stage in stages:
        for microbatch in ("auto", 2):
            net, name = Encoder(), "dice" if stage == 3 else "negatives"
            oracle, engine = Whole(net, name, clip=0.3), initialize(net, stage)
            step = Step(engine, microbatch=microbatch, clip=0.3)
            for seed, rows in enumerate([[5, 2], [0, 4]]):
                batch = make_batch(sum(rows), seed)
                oracle.follow(take(step, name, engine, net, share(batch, rows)), batch)
            oracle.assert_same_change(weights_of(engine), 1e-4)
        if stage == 3:
            with pytest.raises(ValueError, match="uses 'log_scale', which is sharded"):
                take(step, "negatives", engine, net, make_batch(4))

            def differs_without_gradients(rows, engine=engine):
                return {"rows": Cat(engine(rows["tokens"]) * (1 + torch.is_grad_enabled()))}

            report = step(differs_without_gradients, share(make_batch(8)), objective=lambda whole: whole["rows"].std())
            wanted = (2 * oracle.model(make_batch(8)["tokens"].cpu())).std().item()
            assert report.loss == pytest.approx(wanted, rel=1e-4)


@needs_deepspeed
@pytest.mark.parametrize("stages", [[2, 3], pytest.param([0, 1], marks=pytest.mark.slow)], ids=str)
def test_under_zero(stages):
    run(2, under_zero, stages, frameworks=True, timeout=300)


def experts(kind, **options):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"num_local_experts": 4} if kind == "Mixtral" else {"num_experts": 4, "moe_intermediate_size": 8}
    config = getattr(transformers, f"{kind}Config")(
        **sizes,
        **{"vocab_size": 12, "num_key_value_heads": 2, "num_experts_per_tok": 2, "initializer_range": 0.3},
        **{"output_router_logits": True, "router_aux_loss_coef": 0.1, "experts_implementation": "eager"} | options,
    )
    torch.manual_seed(0)
    return getattr(transformers, f"{kind}ForCausalLM")(config)


def padded(rows, seed, lengths=None):
    lengths = torch.tensor(lengths or [2 + row % 5 for row in range(rows)])
    ids = make_batch(rows, seed, length=max(*lengths, 6))["tokens"].cpu()
    mask = torch.arange(ids.size(1)) < lengths[:, None]
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def whole(model, batch):
    count = (batch["labels"][:, 1:] != -100).sum()
    return model(**batch).loss * count, count


def balanced(kind):
    from truestep.integrations.transformers import causal_lm_loss

    model, rank = experts(kind), dist.get_rank()
    oracle = Oracle(model, loss=whole)
    step, loss_fn = Step(fully_shard(model), sgd(model.parameters())), causal_lm_loss(model)
    for seed, (rows, most) in enumerate([([3, 2], 8), ([6, 0], 3)]):
        fault = Fault(model.model.norm, "forward", lambda rows, most=most: rows > most)
        batch = padded(sum(rows), seed)
        report = step(loss_fn, {name: field.split(rows)[rank] for name, field in batch.items()})
        fault.remove()
        oracle.follow(report, batch)
        assert (report.retries, report.spilled) == (seed, 0)
    oracle.assert_same_change(whole_weights(model), 1e-4)
    unlabelled = padded(2, 0) | {"labels": torch.full((2, 6), -100)}
    assert "empty batch" in step(loss_fn, unlabelled).skip_reason
    doubled = functools.wraps(loss_fn)(lambda rows: type(mean := loss_fn(rows))(2 * mean.total, mean.count))
    assert step(doubled, padded(2, 0)).loss == pytest.approx(2 * oracle.model(**padded(2, 0)).loss.item(), rel=1e-4)


@needs_accelerate
@pytest.mark.parametrize("kind", ["Mixtral", pytest.param("Qwen3Moe", marks=pytest.mark.slow)])
def test_the_balance_of_experts_is_over_the_global_batch(kind):
    run(2, balanced, kind, frameworks=True, timeout=300)


@needs_accelerate
def test_the_users_pieces_stay_where_two_passes_cannot_run():
    from truestep.integrations.transformers import causal_lm_loss

    model, generator = experts("Mixtral"), torch.Generator()
    model.model.embed_tokens.register_forward_hook(lambda _, __, x: x + torch.randn(x.shape, generator=generator))
    report = Step(model, sgd(model.parameters()), microbatch=2)(causal_lm_loss(model), padded(4, 0))
    assert (report.applied, report.count) == (True, 10)


@needs_accelerate
@pytest.mark.parametrize(
    ("configured", "keywords", "lengths", "options"),
    [
        (False, {"output_router_logits": True}, [2, 6, 3, 5], {"microbatch": 2}),
        (True, {"output_router_logits": False}, [2, 6, 3, 5], {"microbatch": 2}),
        (True, {}, [2, 6, 3, 5, 0, 0], {"microbatch": 2}),
        (True, {}, [90, 4, 3, 7, 80, 5], {"split": Sequences()}),
        pytest.param(True, {}, [9, 4, 3, 7], {"split": Sequences(pack=True), "microbatch": 16}, marks=pytest.mark.slow),
    ],
    ids=["asked by the batch", "declined by the batch", "rows of padding", "sorted", "packed"],
)
def test_the_balance_is_that_of_one_forward(configured, keywords, lengths, options):
    from truestep.integrations.transformers import causal_lm_loss

    model, batch = experts("Mixtral", output_router_logits=configured), padded(len(lengths), 0, lengths)
    oracle = Oracle(model, loss=lambda model, batch: whole(model, batch | keywords))
    report = Step(model, sgd(model.parameters()), **options)(causal_lm_loss(model), batch | keywords)
    oracle.follow(report, batch)
    oracle.assert_same_change(whole_weights(model), 1e-4)


@needs_accelerate
@pytest.mark.slow
def test_a_balance_whose_weight_has_another_name():
    import transformers

    from truestep.integrations.transformers import causal_lm_loss

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_key_value_heads": 1}
    sizes |= {"kv_channels": 4, "num_local_experts": 4, "vocab_size": 12, "initializer_range": 0.3}
    torch.manual_seed(0)
    model = transformers.JetMoeForCausalLM(transformers.JetMoeConfig(**sizes, aux_loss_coef=0.5))
    oracle, batch = Oracle(model, loss=whole), padded(4, 0) | {"output_router_logits": True}
    oracle.follow(Step(model, sgd(model.parameters()), microbatch=2)(causal_lm_loss(model), batch), batch)
    oracle.assert_same_change(whole_weights(model), 1e-4)
