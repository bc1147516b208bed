"""The balance loss of a mixture of experts under Trainer."""

import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from framework_setup import VOCABULARY, accelerate_as_on_gpus, collate, oracle_of, summed, weights_of
from on_sequences import tokens, train
from on_trainer import FSDP, ROWS, logged, make_trainer

from harness.faults import Fault

WEIGHT = 0.5
# The second window has a full batch on one rank, a short one on the other, and a third on the first.
SOME = ROWS[:26]


def experts(kind="Mixtral", **options):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"num_local_experts": 4} if kind == "Mixtral" else {"num_experts": 4, "moe_intermediate_size": 8}
    config = getattr(transformers, f"{kind}Config")(
        **sizes,
        **{"vocab_size": VOCABULARY, "num_key_value_heads": 2, "num_experts_per_tok": 2, "initializer_range": 0.3},
        **{"output_router_logits": True, "router_aux_loss_coef": WEIGHT, "experts_implementation": "eager"} | options,
    )
    torch.manual_seed(0)
    return getattr(transformers, f"{kind}ForCausalLM")(config)


def balanced_over(size):
    def loss(model, window):
        rows = window["rows"]
        total, count = summed(model, collate(rows))
        batches = (collate(rows[at : at + size]) for at in range(0, len(rows), size))
        balances = [model(**batch, output_router_logits=True).aux_loss for batch in batches]
        return total + WEIGHT * sum(balances) / len(balances) * count, count

    return loss


def train_and_compare(model, size, most=4, extra=None, rows=SOME, **options):
    oracle = oracle_of(model, loss=balanced_over(size))
    Fault(model.model.norm, "forward", lambda rows: rows > most and dist.get_rank() == 1)
    with accelerate_as_on_gpus():
        trainer = make_trainer(model, rows=rows, extra=extra, **options)
        trainer.train()
    weights = weights_of(model)
    losses, _, counts = zip(*(oracle.step({"rows": rows[at : at + 16]}) for at in range(0, len(rows), 16)), strict=True)
    oracle.assert_same_change(weights, 1e-4)
    assert logged(trainer, "loss") == pytest.approx(losses, rel=1e-4)
    assert not any("spilled" in entry for entry in trainer.state.log_history)
    return trainer, counts[-1]


def case_a_cut_keeps_each_batchs_balance():
    trainer, count = train_and_compare(experts(), 4, most=2)
    assert (logged(trainer, "retries")[0], logged(trainer, "microbatch")[0]) == (1, 2)
    assert trainer.last_report.count == count


def case_the_balance_of_the_window():
    trainer, count = train_and_compare(experts(), 16, extra={"router_balance": "window"})
    assert trainer.last_report.count == count


def on_uneven_rows(size, model=None, **options):
    balanced = balanced_over(size)
    return train(model=model or experts(), loss=lambda model, rows: balanced(model, {"rows": rows}), **options)


def case_rows_are_sorted_only_for_the_windows_balance():
    shapes, stock = on_uneven_rows(4)
    assert shapes == stock
    shapes, stock = on_uneven_rows(16, extra={"router_balance": "window"})
    assert shapes[-1] not in stock
    assert max(tokens(shapes)) <= max(tokens(stock))


def case_a_balance_of_another_form_keeps_its_batches():
    source = transformers.models.mixtral.modeling_mixtral
    balance = source.load_balancing_loss_func
    with mock.patch.object(source, "load_balancing_loss_func", lambda *given: balance(*given).square()):
        shapes, stock = on_uneven_rows(4)
    assert shapes[-2:] == stock


def case_packed_batches_are_cut_and_keep_their_balance():
    options = {"collator": transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)}
    shapes, stock = on_uneven_rows(4, experts(use_cache=False), **options)
    assert shapes == stock
    options["fits"] = lambda shape: shape[1] <= 112 or not dist.get_rank()
    shapes, _ = on_uneven_rows(4, experts(use_cache=False), **options)
    assert shapes[-1][1] <= 112


def case_the_collator_asks_for_the_balance():
    extra = {"data_collator": lambda rows: collate(rows) | {"output_router_logits": True}}
    train_and_compare(experts(output_router_logits=False), 4, most=2, extra=extra)


def case_a_batch_that_fits_has_one_forward():
    model, calls = experts(), []
    model.model.embed_tokens.register_forward_hook(lambda _, __, output: calls.append(output.dtype))
    train_and_compare(model, 4, rows=ROWS[:16])
    assert calls.count(torch.float32) == 2


def case_experts_under_fsdp():
    train_and_compare(experts("Qwen3Moe"), 4, **FSDP)
    train_and_compare(experts("Qwen3Moe"), 4, most=2, **FSDP)
    train_and_compare(experts("Qwen3Moe"), 16, most=2, extra={"router_balance": "window"}, **FSDP)


def case_the_users_batches_stay_where_two_passes_cannot_run():
    calls = itertools.count()

    def differs_in_each_first_pass(_, __, output):
        return output * (1 + (output.dtype == torch.float32 and next(calls) in (0, 4)))

    model, options = experts(), {"rows": ROWS[:16], "extra": {"router_balance": "window"}}
    model.model.embed_tokens.register_forward_hook(differs_in_each_first_pass)
    train_and_compare(model, 4, **options)


def case_router_balance_is_checked():
    with pytest.raises(ValueError, match='must be "batch" or "window"'):
        make_trainer(experts(), extra={"router_balance": True})
    with pytest.raises(ValueError, match="needs a causal language model that adds a balance loss"):
        make_trainer(experts(), extra={"router_balance": "window"}, label_smoothing_factor=0.1).train()
