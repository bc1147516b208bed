"""truestep's Trainer against the oracle."""

import codecs
import functools
import json
import math
import re
import warnings
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from framework_setup import (
    VOCABULARY,
    accelerate_as_on_gpus,
    assert_equal,
    collate,
    forget_accelerator,
    make_model,
    make_rows,
    oracle_of,
    sgd,
    shaken,
    shifted,
    summed,
    weights_of,
)
from torch.distributed.tensor import DTensor
from torch.nn.functional import cross_entropy

from harness.device import ON_GPU
from harness.faults import Fault
from truestep import StepError
from truestep.integrations.transformers import Trainer, TrainerMixin
from truestep.policies import ZClip

# Two ranks × 2 windows' batches × 4 rows, twice, and a last window half full.
ROWS = make_rows(40)
# On a CPU the stock Trainer cannot save a full state dict either.
FSDP_CONFIG = {"version": 2, "cpu_ram_efficient_loading": False, "state_dict_type": "SHARDED_STATE_DICT"}
FSDP = {"fsdp": True, "fsdp_config": FSDP_CONFIG}


def make_trainer(model, kind=Trainer, rows=ROWS, extra=None, **options):
    forget_accelerator()
    defaults = {
        "output_dir": "out",
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 1,
        "max_grad_norm": 0.5,
        "lr_scheduler_type": "constant",
        "train_sampling_strategy": "sequential",
        "logging_steps": 1,
        "save_strategy": "no",
        "remove_unused_columns": False,
        "use_cpu": not ON_GPU,
        "disable_tqdm": True,
    }
    extra = extra or {}
    if "optim" not in options and options.keys() & {"fsdp", "deepspeed"}:  # These take no ready optimizer.
        extra = {"optimizer_cls_and_kwargs": (torch.optim.SGD, {"lr": 0.1, "momentum": 0.5}), **extra}
    elif "optim" not in options:
        extra = {"optimizers": (sgd([param for param in model.parameters() if param.requires_grad]), None), **extra}
    arguments = transformers.Seq2SeqTrainingArguments(**defaults | options)
    return kind(model, arguments, train_dataset=rows, **{"data_collator": collate, **extra})


def windows(rows=ROWS):
    return [collate(rows[start : start + 16]) for start in range(0, len(rows), 16)]


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if "loss" in entry]


def train_and_compare(model, loss=summed, rows=ROWS, tolerance=2e-5, clip=0.5, **options):
    oracle = oracle_of(model, clip, loss)
    trainer = make_trainer(model, rows=rows, **options)
    trainer.train()
    weights = weights_of(model)
    losses, norms, counts = zip(*map(oracle.step, windows(rows)), strict=True)
    oracle.assert_same_change(weights, tolerance)
    assert logged(trainer, "loss") == pytest.approx(losses, rel=tolerance)
    assert logged(trainer, "grad_norm") == pytest.approx(norms, rel=tolerance)
    assert int(trainer.last_report.count) == counts[-1]
    return trainer


def case_gpt2():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*lr_scheduler.step")
        train_and_compare(make_model("gpt2"))


def case_llama_without_clipping():
    train_and_compare(make_model("llama"), clip=None, max_grad_norm=0.0)


def case_single_rows_of_which_one_counts_nothing():
    train_and_compare(make_model("llama"), extra={"step_options": {"microbatch": 1}})


def case_gradient_checkpointing():
    train_and_compare(make_model("llama"), gradient_checkpointing=True)


def case_compiled():
    model = make_model("gpt2")
    train_and_compare(model, torch_compile=True, torch_compile_backend="eager", rows=[ROWS[3], *[ROWS[1]] * 15])


def case_fsdp2():
    with accelerate_as_on_gpus():
        trainer = train_and_compare(make_model("llama"), **FSDP)
    assert all(isinstance(param, DTensor) for param in trainer.model.parameters())


def case_bf16():
    train_and_compare(make_model("llama"), tolerance=3e-2, bf16=True)


def case_fp16_is_scaled_once():
    with accelerate_as_on_gpus():
        trainer = train_and_compare(make_model("llama"), tolerance=5e-3, fp16=True)
    assert trainer.last_report.loss_scale == trainer.accelerator.scaler.get_scale() == 512


def case_lora():
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    train_and_compare(shaken(peft.get_peft_model(make_model("llama"), config)), save_strategy="epoch")
    dist.barrier()
    assert {"adapter_model.safetensors", "truestep.json"} <= {path.name for path in Path("out/checkpoint-3").iterdir()}


def case_labels_that_are_not_shifted():
    unshifted = functools.partial(summed, targets=lambda labels: labels)
    train_and_compare(make_model("bert", transformers.AutoModelForMaskedLM), unshifted)
    # This one is a causal model by every outward sign.
    train_and_compare(make_model("bart"), unshifted)

    class Seq2Seq(TrainerMixin, transformers.Seq2SeqTrainer):
        pass

    train_and_compare(make_model("bart", transformers.AutoModelForSeq2SeqLM), unshifted, kind=Seq2Seq)


def case_one_label_for_each_row():
    rows = [row | {"labels": row["input_ids"][0] % 2} for row in ROWS]
    model = make_model("bert", transformers.AutoModelForSequenceClassification)
    train_and_compare(model, functools.partial(summed, targets=lambda labels: labels), rows)


def case_label_smoothing():
    train_and_compare(make_model("gpt2"), functools.partial(summed, label_smoothing=0.1), label_smoothing_factor=0.1)


def case_compute_loss_func():
    def loss(outputs, labels, num_items_in_batch):
        total = cross_entropy(outputs.logits.flatten(0, 1), labels.flatten(), reduction="sum")
        return total / num_items_in_batch

    unshifted = functools.partial(summed, targets=lambda labels: labels)
    train_and_compare(make_model("llama"), unshifted, extra={"compute_loss_func": loss})


def case_subclass_with_class_weights_and_its_own_training_step():
    weight, sizes = torch.linspace(0.1, 3, VOCABULARY), []

    class Weighted(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            labels = shifted(inputs.pop("labels"))
            return cross_entropy(model(**inputs).logits.flatten(0, 1), labels.flatten(), weight.to(labels.device))

        def training_step(self, model, inputs, num_items_in_batch=None):
            sizes.append(len(inputs["labels"]))
            return super().training_step(model, inputs, num_items_in_batch)

    class Mixed(TrainerMixin, Weighted):
        pass

    def loss(model, batch):
        labels = shifted(batch["labels"])
        return summed(model, batch, weight=weight.double())[0], weight[labels[labels >= 0]].sum()

    train_and_compare(make_model("gpt2"), loss, kind=Mixed)
    assert sizes == [4] * 5


def case_out_of_memory_on_one_rank():
    for phase, options in [("forward", {"auto_find_batch_size": True}), ("backward", {}), ("backward", FSDP)]:
        model = make_model("llama")
        oracle = oracle_of(model)
        fault = Fault(model.model.layers[0].mlp, phase, lambda rows: rows > 2 and dist.get_rank() == 1)
        with accelerate_as_on_gpus():
            trainer = make_trainer(model, **options)
            trainer.train()
        weights = weights_of(model)
        assert logged(trainer, "loss") == pytest.approx([oracle.step(window)[0] for window in windows()], rel=1e-5)
        oracle.assert_same_change(weights)
        assert trainer.last_report.microbatch == 2
        assert logged(trainer, "microbatch") == [2, 2, 2]
        assert logged(trainer, "retries")[0] == 1
        assert bool(fault.fired) == (dist.get_rank() == 1)


def case_nan_on_one_rank_skips_the_step_and_the_scheduler():
    model = make_model("gpt2")
    oracle, trainer = oracle_of(model), make_trainer(model)
    Fault(model.lm_head, "backward", lambda _: trainer.state.global_step == 1 and dist.get_rank() == 1, error=None)
    trainer.train()
    for window in windows()[::2]:
        oracle.step(window)
    oracle.assert_same_change(weights_of(model))
    assert [math.isfinite(norm) for norm in logged(trainer, "grad_norm")] == [True, False, True]
    assert (trainer.state.global_step, trainer.lr_scheduler.last_epoch) == (3, 2)
    assert logged(trainer, "skips") == [0, 1, 0]


def case_callbacks_schedule_and_evaluation_are_as_in_the_stock_trainer():
    class Spy(transformers.TrainerCallback):
        def __init__(self):
            self.events, self.numbers = [], []
            for event in (name for name in dir(transformers.TrainerCallback) if name.startswith("on_")):
                setattr(self, event, functools.partial(self.note, event))

        def note(self, event, args, state, control, model, logs=None, **_):
            self.events.append((event, state.global_step))
            if "optimizer" in event:
                self.numbers += [model.lm_head.weight.grad.norm().item(), model.lm_head.weight.norm().item()]
            self.numbers += [(logs or {}).get(name, 0) for name in ("learning_rate", "eval_loss", "loss", "grad_norm")]

    # The stock Trainer counts Llama's tokens rightly.
    spies = Spy(), Spy()
    for kind, spy in zip((transformers.Trainer, Trainer), spies, strict=True):
        extra = {"callbacks": [spy], "eval_dataset": ROWS[4:20]}
        options = {"eval_strategy": "steps", "eval_steps": 2, "lr_scheduler_type": "linear", "num_train_epochs": 2}
        make_trainer(make_model("llama"), kind, extra=extra, **options).train()
    assert spies[1].events == spies[0].events
    assert spies[1].numbers == pytest.approx(spies[0].numbers, rel=1e-4)


def resumes_bit_for_bit(folder, dtype=torch.float32, step_options=None, **options):
    options |= {"output_dir": folder, "save_strategy": "steps", "save_steps": 2, "num_train_epochs": 2}
    extra = {"step_options": step_options}
    options |= {"optim": "adamw_torch_fused", "learning_rate": 0.01}
    ends = []
    for checkpoint in (None, f"{folder}/checkpoint-2"):
        with accelerate_as_on_gpus():
            trainer = make_trainer(make_model("llama").to(dtype), extra=extra, lr_scheduler_type="linear", **options)
            trainer.train(checkpoint)
        ends.append((weights_of(trainer.model), trainer.last_report))
        dist.barrier()
    assert_equal(ends[0][0], ends[1][0])
    assert ends[0][1] == ends[1][1]


def case_resuming():
    resumes_bit_for_bit("masters", torch.bfloat16, {"grad_dtype": torch.float32, "clip": ZClip(warmup=2)})
    resumes_bit_for_bit("scale", fp16=True)


def case_resuming_under_fsdp2():
    resumes_bit_for_bit("sharded", step_options={"clip": ZClip(warmup=2)}, **FSDP)


def case_resuming_from_stock_resaved_and_damaged_checkpoints():
    model = make_model("llama")
    oracle, file = oracle_of(model), Path("out/checkpoint-3/truestep.json")
    make_trainer(model, transformers.Trainer, save_strategy="steps", save_steps=2).train()
    dist.barrier()
    trainer = make_trainer(make_model("llama"), save_strategy="steps", save_steps=3)
    trainer.train("out/checkpoint-2")
    for window in windows():
        oracle.step(window)
    oracle.assert_same_change(weights_of(trainer.model))

    def resume_from(content):
        dist.barrier()
        if dist.get_rank() == 0:
            file.write_bytes(content(file.read_bytes()))
        dist.barrier()
        trainer = make_trainer(make_model("llama"), num_train_epochs=2)
        trainer.train(str(file.parent))
        return trainer

    resaved = resume_from(lambda old: codecs.BOM_UTF8 + json.dumps(json.loads(old), indent=2).encode() + b"\r\n")
    assert resaved.state.global_step == 6
    with pytest.raises(ValueError, match=r"Cannot resume from .*truestep.json"):
        resume_from(lambda old: old[:40])


def case_training_twice():
    model = make_model("gpt2")
    oracle, trainer = oracle_of(model), make_trainer(model)
    for _ in range(2):
        trainer.train()
        for window in windows():
            oracle.step(window)
    oracle.assert_same_change(weights_of(model))


def case_an_error_on_one_rank_is_raised_on_both():
    model = make_model("gpt2")
    Fault(model.lm_head, "forward", lambda _: dist.get_rank() == 1, error=lambda: KeyError("odd row"))
    with pytest.raises(KeyError if dist.get_rank() == 1 else StepError, match="odd row"):
        make_trainer(model).train()


def case_what_would_be_wrong_is_refused():
    with pytest.raises(TypeError, match="List it first"):
        type("Late", (transformers.Trainer, TrainerMixin), {})

    class Counting(transformers.Trainer):
        def get_batch_samples(self, *args):
            return super().get_batch_samples(*args)[0], 16

    for bases, members in [((TrainerMixin, Counting), {}), ((Trainer,), {"_get_num_items_in_batch": print})]:
        with pytest.raises(ValueError, match="counts num_items_in_batch itself"):
            make_trainer(make_model(), type("OwnCount", bases, members)).train()
    with pytest.raises(ValueError, match="steps during the backward"):
        make_trainer(make_model(), optim="galore_adamw_layerwise")
    with pytest.raises(ValueError, match="sets Step's split itself"):
        make_trainer(make_model(), extra={"step_options": {"split": print}})


def case_page():
    if ON_GPU:
        pytest.skip("the page is written for the CPU")
    text, names = (Path(__file__).parents[2] / "docs/trainer.md").read_text(encoding="utf-8"), {"__name__": __name__}
    first, second = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    exec(first, names)
    assert names["trainer"].last_report.count == 2 * 3
    exec(second, names)


def case_an_untested_version_is_named():
    with mock.patch("transformers.__version__", "9.0.1"), pytest.warns(UserWarning, match="transformers .* not 9.0.1"):
        make_trainer(make_model())
