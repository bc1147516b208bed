"""The training loops that frameworks.py compares. Each runs one window of `rows`, without clipping."""

import functools
import importlib

import frameworks_dpo
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from torch.utils.data import DataLoader

from truestep import Step
from truestep.integrations.transformers import Trainer, TrainerMixin, causal_lm_loss

RANKS, ROWS, WINDOW = 2, 4, 2
ARGUMENTS = {
    "per_device_train_batch_size": ROWS,
    "auto_find_batch_size": True,
    "max_steps": 1,
    "max_grad_norm": 0.0,
    "lr_scheduler_type": "constant",
    "train_sampling_strategy": "sequential",
    "save_strategy": "no",
    "remove_unused_columns": False,
    "disable_tqdm": True,
    "use_cpu": True,
}


def collate(rows):
    tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {"input_ids": tokens, "labels": tokens.masked_fill(tokens == 0, -100)}


def own_loader(rows, size):
    """This rank's rows, dealt in batches as Accelerate deals them."""
    own = [row for index, row in enumerate(rows) if index // ROWS % RANKS == dist.get_rank()]
    return DataLoader(own, size, collate_fn=collate)


def forget_accelerator():
    AcceleratorState._reset_state(True)
    GradientState._reset_state()


class Seq2SeqTrainer(TrainerMixin, transformers.Seq2SeqTrainer):
    pass


def trainer(kind, model, optimizer, rows, folder, window=WINDOW, collate=collate):
    forget_accelerator()
    arguments = transformers.Seq2SeqTrainingArguments(folder, gradient_accumulation_steps=window, **ARGUMENTS)
    kind(model, arguments, data_collator=collate, train_dataset=rows, optimizers=(optimizer, None)).train()


def dpo(package, model, optimizer, rows, folder):
    forget_accelerator()
    arguments = {"output_dir": folder, "gradient_accumulation_steps": WINDOW, **ARGUMENTS}
    frameworks_dpo.train(importlib.import_module(package).DPOTrainer, model, optimizer, rows, arguments)


def accelerate_stock(model, optimizer, rows, folder):
    forget_accelerator()
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=WINDOW)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(rows, ROWS, collate_fn=collate))
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()


def accelerate_step(model, optimizer, rows, folder):
    forget_accelerator()
    model, optimizer = Accelerator(cpu=True).prepare(model, optimizer)
    with Step(model, optimizer) as step:
        for batch in own_loader(rows, ROWS * WINDOW):
            step(causal_lm_loss(model), batch)


def lightning_fit(mode, model, optimizer, rows, folder):
    import lightning

    from truestep.integrations.lightning import TruestepPrecision

    class Module(lightning.LightningModule):
        def configure_optimizers(self):
            return optimizer

        def training_step(self, batch):
            if self.automatic_optimization:
                return model(**batch).loss
            with Step(self.trainer.model, self.optimizers()) as step:
                step(causal_lm_loss(model), batch)
            return None

    module, manual = Module(), mode == "step"
    module.model, module.automatic_optimization = model, not manual
    lightning.Trainer(
        accelerator="cpu",
        devices=RANKS,
        strategy="ddp",
        plugins=TruestepPrecision() if mode == "plugin" else None,
        accumulate_grad_batches=1 if manual else WINDOW,
        max_epochs=1,
        use_distributed_sampler=False,
        barebones=True,
    ).fit(module, own_loader(rows, ROWS * WINDOW if manual else ROWS))


def deepspeed_engine(stage, model, optimizer, window):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes minutes to compile.
    config = {"train_micro_batch_size_per_gpu": ROWS, "gradient_accumulation_steps": window, "gradient_clipping": 0.0}
    zero = {"stage": stage, "reduce_bucket_size": 10**6}  # The default bucket takes 2 GB.
    config |= {"zero_optimization": zero, "zero_allow_untested_optimizer": True}
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def deepspeed_stock(stage, model, optimizer, rows, folder):
    engine = deepspeed_engine(stage, model, optimizer, WINDOW)
    for batch in own_loader(rows, ROWS):
        engine.backward(engine(**batch).loss)
        engine.step()


def deepspeed_step(stage, model, optimizer, rows, folder):
    engine = deepspeed_engine(stage, model, optimizer, 1)
    with Step(engine) as step:
        for batch in own_loader(rows, ROWS * WINDOW):
            step(causal_lm_loss(engine), batch)


# name: (package, loop)
LOOPS = {
    "Transformers' Trainer": ("transformers", functools.partial(trainer, transformers.Trainer)),
    "truestep's Trainer": ("transformers", functools.partial(trainer, Trainer)),
    "TRL's DPOTrainer": ("trl", functools.partial(dpo, "trl")),
    "truestep's DPOTrainer": ("trl", functools.partial(dpo, "truestep.integrations.trl")),
    "Accelerate": ("accelerate", accelerate_stock),
    "Accelerate with Step": ("accelerate", accelerate_step),
    "Lightning": ("lightning", functools.partial(lightning_fit, "stock")),
    "Lightning with the plugin": ("lightning", functools.partial(lightning_fit, "plugin")),
    "Lightning with Step": ("lightning", functools.partial(lightning_fit, "step")),
    **{
        f"DeepSpeed ZeRO {stage}{suffix}": ("deepspeed", functools.partial(loop, stage))
        for stage in (0, 2)
        for suffix, loop in (("", deepspeed_stock), (" with Step", deepspeed_step))
    },
}
SEQ2SEQ_LOOPS = {
    "Transformers' Seq2SeqTrainer": functools.partial(trainer, transformers.Seq2SeqTrainer),
    "the same with TrainerMixin": functools.partial(trainer, Seq2SeqTrainer),
}
