"""Transformers' Trainer, with one import changed.

torchrun --nproc-per-node 2 examples/with_trainer.py
"""

import tempfile

import torch
from _tiny_lm import collate, make_model, make_rows
from transformers import TrainingArguments

from truestep.integrations.transformers import Trainer

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        max_steps=8,
        learning_rate=0.02,
        max_grad_norm=1.0,
        logging_steps=1,
        save_strategy="no",
        remove_unused_columns=False,
        use_cpu=not torch.cuda.is_available(),
    )
    trainer = Trainer(make_model(), arguments, data_collator=collate, train_dataset=make_rows())
    trainer.train()
