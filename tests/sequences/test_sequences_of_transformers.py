"""`Sequences` on Transformers' models, under DeepSpeed, and compiled."""

import importlib.util
import random
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from uneven import LENGTHS, UNEVEN, Attending, Beside, language_loss, next_token, padded

from harness.device import DEVICE
from harness.model import VOCABULARY
from harness.oracle import Oracle, sgd
from harness.ranks import run
from truestep import Mean, Sequences, Step

needs_transformers = pytest.mark.skipif(not importlib.util.find_spec("accelerate"), reason="needs Transformers")
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": VOCABULARY}
LLAMA = SMALL | {"intermediate_size": 24, "num_key_value_heads": 1}


def make(kind, head="CausalLM", **options):
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, bos_token_id=1, eos_token_id=1, pad_token_id=0, **options)
    return getattr(transformers, f"AutoModelFor{head}").from_config(config).to(DEVICE).eval()


def causal(model, batch):
    return next_token(model(**{name: field for name, field in batch.items() if name != "labels"}).logits, batch)


def absolute_positions():
    for options in ({"left": True}, {"left": True, "positions": True}, {}):
        beside = Beside(make("gpt2", **SMALL), causal)
        beside.follow(padded(**options))
        assert (min(width for _, width in beside.shapes) < 150) == (options != {"left": True})


def an_encoder_decoder():
    """Its labels are as wide as its inputs, and the short rows have the long ones."""

    def loss(model, batch):
        logits = model(**batch).logits
        return cross_entropy(logits.mT, batch["labels"], reduction="sum"), (batch["labels"] != -100).sum()

    model = make("t5", "Seq2SeqLM", **SMALL, d_ff=16, d_kv=8, num_decoder_layers=1, decoder_start_token_id=0)
    beside = Beside(model, loss)
    beside.follow(padded() | {"labels": padded([150, *UNEVEN[2:], 90])["labels"]})
    assert min(width for _, width in beside.shapes) == 16


def rotary_embeddings_that_go_by_the_width():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4, "factor": 2.0}
    rope |= {"original_max_position_embeddings": 100, "rope_theta": 1e4}
    beside = Beside(make("llama", **LLAMA, rope_parameters=rope, max_position_embeddings=200), causal, microbatch=600)
    for lengths in ([90, 5, 7], UNEVEN):
        beside.follow(padded(lengths))
        assert {width for _, width in beside.shapes} == {max(lengths)}


def packing_and_the_cache():
    from truestep.integrations.transformers import causal_lm_loss

    beside = Beside(model := make("llama", **LLAMA), causal, split=Sequences(pack=True))
    beside.refuses(padded(), "cannot pack.*use_cache=False")
    beside.loss_fn = causal_lm_loss(model)
    beside.follow(padded())


def a_state_space_layer():
    model = make("mamba", hidden_size=8, num_hidden_layers=1, vocab_size=VOCABULARY, state_size=2, use_cache=False)
    Beside(model, causal, split=Sequences(pack=True)).refuses(padded([9, 5, 12]), "cannot pack")


def dropout_is_no_difference():
    model = make("gpt2", **SMALL).train()
    assert Step(model, sgd(model.parameters()), split=Sequences())(lambda x: Mean(*causal(model, x)), padded()).applied


@needs_transformers
@pytest.mark.parametrize(
    "case",
    [
        absolute_positions,
        an_encoder_decoder,
        rotary_embeddings_that_go_by_the_width,
        packing_and_the_cache,
        a_state_space_layer,
        dropout_is_no_difference,
    ],
)
def test_a_model(case):
    run(1, case, frameworks=True, reuse=True)


def under_deepspeed(stages):
    sys.path.append(str(Path(__file__).parents[1] / "deepspeed_engine"))
    from deepspeed_cases import initialize, weights_of

    for stage in stages:
        engine, oracle = initialize(Attending(), stage), Oracle(Attending(), loss=language_loss)
        with Step(engine, clip=0, split=Sequences()) as step:
            for seed, rows in enumerate([[6, 2], [3, 5]]):
                share = {name: field.split(rows)[dist.get_rank()] for name, field in padded(seed=seed).items()}
                report = step(lambda each, engine=engine: Mean(*language_loss(engine, each)), share)
                oracle.follow(report, padded(seed=seed))
                assert report.microbatch <= 300
        oracle.assert_same_change(weights_of(engine), tolerance=1e-4)


@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")
@pytest.mark.slow
@pytest.mark.parametrize("stages", [[3], [0, 1, 2]], ids=str)
def test_deepspeed(stages):
    run(2, under_deepspeed, stages, frameworks=True, timeout=200)


@pytest.mark.slow
@pytest.mark.parametrize("pack", [False, True])
def test_few_graphs_are_compiled(pack):
    graphs, model, draw = [], Attending(), random.Random(0)
    torch.compiler.reset()
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    step = Step(compiled, sgd(model.parameters()), split=Sequences(pack=pack))
    for seed in range(8):
        batch = padded(draw.sample(LENGTHS["code_alpaca"], 16), seed=seed)
        assert step(lambda each: Mean(*language_loss(compiled, each)), batch).applied
    assert 0 < len(graphs) <= 2
