"""`SentenceTransformerTrainer` against the package's own losses in one float64 process, on the batches that it drew."""

import functools
import importlib.util
import logging
import random
from pathlib import Path
from unittest import mock

import pytest
import sentence_transformers
import tokenizers
import torch
import torch.distributed as dist
import transformers
from datasets import Dataset
from framework_setup import accelerate_as_on_gpus, forget_accelerator, shaken
from on_zero import config, on_any_ranks
from renaming import Renamer
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer import losses, modules
from torch import nn

from harness.device import ON_GPU
from harness.faults import Fault
from harness.oracle import Oracle, whole_weights
from truestep import Sequences
from truestep._compat import embedding_names, names
from truestep.integrations.sentence_transformers import SentenceTransformerTrainer

WORDS = ["[PAD]", *"abcdefghijklmnopqrst"]
SIZE = 6
Negatives = losses.MultipleNegativesRankingLoss


def make_tokenizer():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, "[PAD]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return tokenizer


def make_model(dropout=0.0, seed=0, **pooling):
    folder = Path(f"encoder-{dropout}-{seed}").absolute()
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    settings = transformers.BertConfig(
        vocab_size=len(WORDS),
        **sizes,
        max_position_embeddings=16,
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=0.0,
    )
    torch.manual_seed(seed)
    encoder = shaken(transformers.BertModel(settings))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=make_tokenizer(), pad_token="[PAD]")
    is_there = [folder.exists()]
    dist.broadcast_object_list(is_there)
    for part in () if is_there[0] else (encoder, *[tokenizer] * (dist.get_rank() == 0)):
        part.save_pretrained(folder)
    dist.barrier()
    return SentenceTransformer(modules=[modules.Transformer(str(folder)), modules.Pooling(8, **pooling)], device="cpu")


def make_rows(columns=2, label=None, count=None):
    """Two windows of two batches for each rank."""
    count, draw = count or 4 * SIZE * dist.get_world_size(), random.Random(columns)
    texts = {
        f"text{column}": [" ".join(draw.choices(WORDS[1:], k=draw.randint(1, 7))) for _ in range(count)]
        for column in range(columns)
    }
    return Dataset.from_dict(texts | ({"label": [label(draw) for _ in range(count)]} if label else {}))


def make_trainer(model, loss, rows, kind=SentenceTransformerTrainer, extra=None, **options):
    forget_accelerator()
    defaults = {"per_device_train_batch_size": SIZE, "gradient_accumulation_steps": 2, "num_train_epochs": 1}
    defaults |= {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0.5, "lr_scheduler_type": "constant"}
    defaults |= {"logging_steps": 1, "save_strategy": "no", "use_cpu": not ON_GPU, "disable_tqdm": True}
    arguments = SentenceTransformerTrainingArguments("out", **defaults | options)
    with mock.patch.object(kind, "add_model_card_callback"):  # It takes seconds.
        return kind(model, arguments, train_dataset=rows, loss=loss, **extra or {})


def train(trainer):
    """Returns each window's batches: for each place in it, every rank's examples."""
    windows, collator, fetch = [], trainer.data_collator, trainer.get_batch_samples
    seen, collate = {}, type(collator).__call__

    def noting(self, rows):
        batch = collate(self, rows)
        seen[len(seen)] = rows
        return batch | {"number": len(seen) - 1}

    def fetching(*args):
        batches, count = fetch(*args)
        windows.append([seen[batch.pop("number")] for batch in batches])
        return batches, count

    with (
        mock.patch.object(type(collator), "__call__", noting),
        mock.patch.object(trainer, "get_batch_samples", fetching),
    ):
        trainer.train()
    dist.all_gather_object(told := [None] * dist.get_world_size(), windows)
    return [list(zip(*window, strict=True)) for window in zip(*told, strict=True)]


def logged(trainer, name):
    return [entry.get(name) for entry in trainer.state.log_history if "loss" in entry]


def train_and_compare(
    make_loss, rows=None, most=2, joined=None, model=None, tolerance=1e-4, limited=None, phase="forward", **options
):
    """The last rank runs out of memory above `most` rows, also in the encoder that `limited` returns.

    `joined` makes the loss that one process has on all ranks' rows.
    """
    model = model or make_model()
    torch.manual_seed(dist.get_rank())
    loss = make_loss(model)
    held = nn.ModuleDict(loss if isinstance(loss, dict) else {"only": loss})

    def mean_of_batches(reference, window):
        batches = [[row for rows in place for row in rows] for place in window] if joined else sum(window, ())
        values = []
        for rows in batches:
            inputs = trainer.data_collator(rows)
            features, labels = trainer.collect_features(inputs)
            labels = labels.double() if labels is not None and labels.is_floating_point() else labels
            value = reference[inputs.get("dataset_name", "only")](features, labels)
            values.append(sum(value.values()) if isinstance(value, dict) else value)
        return sum(values), len(values)

    plain = nn.ModuleDict({"only": joined(model)}) if joined else held
    oracle = Oracle(plain, functools.partial(torch.optim.SGD, lr=0.1), 0.5)
    oracle.loss = mean_of_batches
    for name, param in oracle.model.named_parameters():
        dist.broadcast(param.detach(), 0)
        oracle.start[name].copy_(param.detach())
    oracle.model.train()
    is_last = dist.get_rank() == dist.get_world_size() - 1
    layer = model[0].auto_model.embeddings if len(model) > 1 else model[0].embedding
    for each in (layer, *([limited()[0].auto_model.embeddings] if limited else [])):
        Fault(each, phase, lambda rows: is_last and rows > most)
    trainer = make_trainer(model, loss, rows or make_rows(), **options)
    windows = train(trainer)
    weights = {name.replace(".module.", "."): weight for name, weight in whole_weights(held).items()}
    # Stock clips the model's gradients only.
    clip = torch.nn.utils.clip_grad_norm_
    clipped = next(each for each in oracle.model.modules() if isinstance(each, SentenceTransformer))
    with mock.patch.object(torch.nn.utils, "clip_grad_norm_", lambda _, limit: clip(clipped.parameters(), limit)):
        wanted = [oracle.step(window)[0] for window in windows]
    assert len(wanted) > 1
    oracle.assert_same_change(weights, tolerance)
    assert logged(trainer, "loss") == pytest.approx(wanted, rel=tolerance)
    return trainer


def assert_cut(trainer, most=2):
    assert logged(trainer, "retries")[0]
    assert max(logged(trainer, "microbatch")) <= most
    assert not any(logged(trainer, "spilled"))


def case_negatives_stay_each_batchs():
    assert_cut(train_and_compare(Negatives))
    assert_cut(train_and_compare(Negatives, make_rows(3), most=4, phase="backward"))


def case_negatives_of_all_ranks():
    gathering = functools.partial(Negatives, gather_across_devices=True)
    assert_cut(train_and_compare(gathering, joined=Negatives))
    assert not any(logged(train_and_compare(gathering, joined=Negatives, most=SIZE), "retries"))


def case_a_batch_that_fits_has_stocks_forwards_and_dropout():
    found = []
    for kind in (SentenceTransformerTrainer, sentence_transformers.SentenceTransformerTrainer):
        model, calls = make_model(dropout=0.3), []
        model[0].register_forward_hook(lambda *_, calls=calls: calls.append(1))
        make_trainer(model, Negatives(model), make_rows(), kind, ddp_find_unused_parameters=True).train()
        found.append((whole_weights(model), len(calls)))
    torch.testing.assert_close(found[0], found[1], rtol=1e-4, atol=1e-5)


def in_twos(make_loss, rows=None, most=2, **options):
    """At a fixed size, which needs no trial."""
    trainer = train_and_compare(make_loss, rows, most, extra={"step_options": {"microbatch": 2}}, **options)
    assert (max(logged(trainer, "microbatch")), max(logged(trainer, "retries"))) == (2, 0)
    return trainer


def case_losses_with_labels():
    in_twos(losses.CoSENTLoss, make_rows(label=random.Random.random))
    in_twos(losses.BatchAllTripletLoss, make_rows(1, coin))


def coin(draw):
    return draw.randrange(2)


def case_the_packages_other_losses():
    def pairs(label=None):
        return make_rows(2, label, count=2 * SIZE * dist.get_world_size())

    def vector(draw):
        return [draw.random() for _ in range(8)]

    scored, matched, classes = pairs(random.Random.random), pairs(coin), make_rows(1, coin)
    for make_loss, rows in (
        (losses.AnglELoss, scored),
        (losses.CosineSimilarityLoss, scored),
        (losses.OnlineContrastiveLoss, matched),
        (losses.BatchHardSoftMarginTripletLoss, classes),
        (losses.BatchSemiHardTripletLoss, classes),
        (losses.MSELoss, pairs(vector)),
        (losses.MarginMSELoss, make_rows(3, random.Random.random)),
        (losses.GlobalOrthogonalRegularizationLoss, pairs()),
        (losses.MegaBatchMarginLoss, pairs()),
        (functools.partial(Negatives, directions=("query_to_doc", "doc_to_query")), pairs()),
    ):
        in_twos(make_loss, rows, 4, gradient_accumulation_steps=1)


def case_prompts_that_are_not_pooled():
    assert_cut(train_and_compare(Negatives, model=make_model(include_prompt=False), prompts={"text0": "a b "}))


def case_gradient_checkpointing():
    assert_cut(train_and_compare(Negatives, gradient_checkpointing=True))


def case_the_state_of_a_loss_moves_once():
    class WithMemory(Negatives):
        def __init__(self, model):
            super().__init__(model)
            self.register_buffer("centre", torch.zeros(8))
            self.calls = 0

        def compute_loss_from_embeddings(self, embeddings, labels):
            self.calls += 1
            self.centre += 0.1 * self.calls
            return super().compute_loss_from_embeddings([each - self.centre for each in embeddings], labels)

    model = make_model()
    Fault(model[0].auto_model.embeddings, "backward", lambda rows: rows > 2 and dist.get_rank() == 0)
    trainer = make_trainer(model, loss := WithMemory(model), make_rows())
    trainer.train()
    assert_cut(trainer)
    assert (loss.calls, loss.centre[0].item()) == (4, pytest.approx(1.0))


def case_a_loss_with_weights_of_its_own():
    for compare in (in_twos, functools.partial(train_and_compare, most=SIZE)):
        compare(lambda model: losses.SoftmaxLoss(model, 8, 3), make_rows(2, lambda draw: draw.randrange(3)))


def case_matryoshka():
    for inner in (Negatives, losses.CachedMultipleNegativesRankingLoss):
        in_twos(lambda model, inner=inner: losses.MatryoshkaLoss(model, inner(model), [8, 4]), make_rows(3), 4)


def case_other_encoders_run_in_parts_too():
    def with_a_twin(model):
        loss = losses.ContrastiveTensionLossInBatchNegatives(model)
        made.append(loss.model1)
        return loss

    for kind in (losses.GISTEmbedLoss, losses.CachedGISTEmbedLoss):
        guide, made = make_model(seed=1), []
        in_twos(lambda model, kind=kind, guide=guide: kind(model, guide, 0.1), limited=lambda guide=guide: guide)
    in_twos(with_a_twin, make_rows(1), limited=made.pop)


def case_a_column_that_is_embedded_twice_or_changed():
    class Twice(Negatives):
        def forward(self, features, labels):
            views = [self.model(each)["sentence_embedding"] for each in (*features, features[0])]
            return self.compute_loss_from_embeddings(views[:2], labels) + views[2].square().mean()

    class Changed(Negatives):
        def forward(self, features, labels):
            return super().forward([each | {"input_ids": each["input_ids"] // 2} for each in features], labels)

    in_twos(Twice)
    in_twos(Changed)
    train_and_compare(Changed, most=SIZE)


def case_cached_losses_keep_their_size_and_recover():
    cached = functools.partial(losses.CachedMultipleNegativesRankingLoss, mini_batch_size=6)
    trainer = train_and_compare(cached, most=3)
    assert (logged(trainer, "retries"), logged(trainer, "microbatch")) == ([0, 0], [3, 3])
    assert_cut(train_and_compare(lambda model: cached(model, gather_across_devices=True), joined=cached))


def case_a_static_embedding():
    torch.manual_seed(0)
    model = SentenceTransformer(modules=[modules.StaticEmbedding(make_tokenizer(), embedding_dim=8)], device="cpu")
    assert_cut(train_and_compare(Negatives, model=model))


def case_a_loss_for_each_data_set():
    rows = {"pairs": make_rows(count=4 * SIZE), "triplets": make_rows(3, count=4 * SIZE)}
    train_and_compare(lambda model: {"pairs": Negatives(model), "triplets": losses.TripletLoss(model)}, rows, 4)


def case_terms_are_logged_once():
    class TwoTerms(Negatives):
        def forward(self, features, labels):
            loss = super().forward(features, labels)
            return {"third": loss / 3, "rest": 2 * loss / 3}

    trainer = train_and_compare(TwoTerms, most=3)
    assert logged(trainer, "third") == pytest.approx([loss / 3 for loss in logged(trainer, "loss")], abs=1e-3)


def case_other_losses_run_whole():
    class OnTokens(Negatives):
        def forward(self, features, labels):
            outputs = [self.model(each) for each in features]
            firsts = [each.get("token_embeddings", each["sentence_embedding"][:, None])[:, 0] for each in outputs]
            return self.compute_loss_from_embeddings(firsts, labels)

    class Overriding(SentenceTransformerTrainer):
        def training_step(self, *args):
            return super().training_step(*args)

    class WithoutDropout(Negatives):
        def forward(self, features, labels):
            loss = Negatives.forward(self.eval(), features, labels)
            self.train()
            return loss

    def layers(model):
        return losses.AdaptiveLayerLoss(model, Negatives(model), n_layers_per_step=-1)

    for make_loss, options in (
        (OnTokens, {}),
        (layers, {}),
        (WithoutDropout, {"model": make_model(dropout=0.3)}),
        (Negatives, {"kind": Overriding}),
        (losses.CachedMultipleNegativesRankingLoss, {"kind": Overriding}),
    ):
        with mock.patch.object(logging.getLogger("truestep"), "warning") as warning:
            train_and_compare(make_loss, most=SIZE, extra={"step_options": {"microbatch": 2}}, **options)
        assert warning.call_count == (dist.get_rank() == 0)


def case_losses_that_embed_in_their_own_way():
    class Scaled(losses.CachedMultipleNegativesRankingLoss):
        def embed_minibatch(self, *args, **kwargs):
            embeddings, state = super().embed_minibatch(*args, **kwargs)
            return embeddings * torch.arange(8), state

    class Halved(losses.CachedGISTEmbedLoss):
        def forward(self, features, labels):
            return super().forward(features, labels) / 2

    class Switching(Negatives):
        def __init__(self, model):
            super().__init__(model)
            self.norms = [model[0].auto_model.embeddings.LayerNorm]

        def forward(self, features, labels):
            with mock.patch.object(self.norms[0], "eps", 1.0):
                return super().forward(features, labels)

    for make_loss in (Scaled, lambda model: Halved(model, make_model(seed=1)), Switching):
        train_and_compare(make_loss, most=SIZE)


def case_a_loss_that_reads_what_its_hook_has_kept():
    class Hooked(Negatives):
        def __init__(self, model, detaches):
            super().__init__(model)
            self.detaches = detaches
            model[0].auto_model.embeddings.register_forward_hook(keep)

        def forward(self, features, labels):
            first = self.model(features[0])["sentence_embedding"]
            size = kept.pop("size")
            embeddings = [first, self.model(features[1])["sentence_embedding"]]
            kept.clear()
            return self.compute_loss_from_embeddings(embeddings, labels) * (size.detach() if self.detaches else size)

    def keep(_, __, output):
        kept["size"] = output[:, 0].exp().mean()

    kept = {}
    for detaches, microbatch in ((False, 2), (True, "auto")):
        options = {"most": SIZE, "extra": {"step_options": {"microbatch": microbatch}}}
        train_and_compare(functools.partial(Hooked, detaches=detaches), **options)


def case_an_evaluation_that_does_not_fit_keeps_its_negatives():
    for make_loss in (Negatives, losses.CachedMultipleNegativesRankingLoss):
        model, options = make_model(), {"extra": {"eval_dataset": make_rows()}, "per_device_eval_batch_size": SIZE}
        trainer = make_trainer(model, make_loss(model), make_rows(), **options)
        wanted = trainer.evaluate()["eval_loss"]
        fault = Fault(model[0].auto_model.embeddings, "forward", lambda rows: rows > 2 and dist.get_rank() == 0)
        assert trainer.evaluate()["eval_loss"] == pytest.approx(wanted, rel=1e-5)
        assert bool(fault.fired) == (dist.get_rank() == 0)


def case_the_error_names_the_setting_to_lower():
    model = make_model()
    Fault(model[0].auto_model.embeddings, "forward", lambda rows: dist.get_rank() == 0)
    with pytest.raises(torch.OutOfMemoryError, match="per_device_train_batch_size"):
        make_trainer(model, Negatives(model), make_rows(), per_device_train_batch_size=2).train()


def case_fsdp():
    settings = {
        "version": 2,
        "auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
        "transformer_layer_cls_to_wrap": ["BertLayer"],
    }
    with accelerate_as_on_gpus():
        in_twos(Negatives, fsdp=True, fsdp_config=settings)


def case_an_error_of_the_loss_is_raised():
    model = make_model()
    with pytest.raises(ValueError, match="at least 2 embeddings"):
        make_trainer(model, Negatives(model), make_rows(1)).train()


def case_a_gather_of_uneven_batches_is_refused():
    model, rows = make_model(), {"pairs": make_rows(count=2 * SIZE), "triplets": make_rows(3, count=2 * SIZE)}
    loss = Negatives(model, gather_across_devices=True)
    trainer = make_trainer(model, loss, rows, multi_dataset_batch_sampler="round_robin")
    if dist.get_world_size() > 1:
        with pytest.raises(ValueError, match="the same rows and columns on every rank"):
            trainer.train()


def case_a_split_is_refused():
    with pytest.raises(ValueError, match="Remove split"):
        make_trainer(model := make_model(), Negatives(model), None, extra={"step_options": {"split": Sequences()}})


def case_each_name_that_is_renamed_is_refused():
    model = make_model()
    renamer = Renamer([owner for owner in names.OWNERS if owner.library is embedding_names.SENTENCE_TRANSFORMERS])
    renamer(lambda: make_trainer(model, Negatives(model), None), collective=False)
    renamer.assert_none_is_left()


@on_any_ranks
def case_deepspeed():
    if importlib.util.find_spec("deepspeed"):
        options = {"deepspeed": config(2) | {"train_micro_batch_size_per_gpu": SIZE}, "use_cpu": False}
        in_twos(functools.partial(Negatives, gather_across_devices=True), joined=Negatives, **options)


def case_bf16():
    model = make_model()
    for layer in model[0].auto_model.encoder.layer:  # Its gradient is zero, so it would move by rounding alone.
        layer.attention.self.key.bias.requires_grad_(False)
    in_twos(Negatives, model=model, tolerance=0.1, bf16=True)


def case_fp16():
    with accelerate_as_on_gpus():
        in_twos(Negatives, tolerance=2e-2, fp16=True)


def case_a_resumed_run_ends_alike_and_evaluates():
    found = []
    for checkpoint in (None, "out/checkpoint-1"):
        model, options = make_model(dropout=0.3), {"save_strategy": "no" if checkpoint else "steps", "save_steps": 1}
        extra = {"step_options": {"microbatch": 2}, "eval_dataset": make_rows()}
        trainer = make_trainer(model, Negatives(model), make_rows(), extra=extra, eval_strategy="steps", **options)
        trainer.train(checkpoint)
        found.append((whole_weights(model), trainer.evaluate()["eval_loss"]))
        dist.barrier()
    torch.testing.assert_close(found[0], found[1], rtol=0, atol=0)
