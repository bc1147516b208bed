"""Lightning, first with the plugin alone, then with a Step under manual optimization.

torchrun --nproc-per-node 2 examples/with_lightning.py
"""

import os

import lightning
import torch
from _tiny_lm import collate, make_model, make_rows
from torch.utils.data import DataLoader

from truestep import Step
from truestep.integrations.lightning import TruestepPrecision
from truestep.integrations.transformers import causal_lm_loss


class Automatic(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = make_model()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.02)

    def training_step(self, batch):
        loss = self.model(**batch).loss
        self.log("loss", loss)
        return loss

    def on_train_batch_end(self, *_):
        self.print("loss {loss:.3f}  norm {grad_norm:.3f}".format_map(self.trainer.callback_metrics))


class Manual(Automatic):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def on_train_start(self):
        self.step = Step(self.trainer.model, self.optimizers(), clip=1.0)

    def training_step(self, batch):
        self.log_dict(self.step(causal_lm_loss(self.model), batch).as_dict())


for module, clip in ((Automatic(), 1.0), (Manual(), None)):
    trainer = lightning.Trainer(
        plugins=TruestepPrecision("bf16-mixed"),
        gradient_clip_val=clip,
        accelerator="cuda" if torch.cuda.is_available() else "cpu",
        devices=int(os.getenv("LOCAL_WORLD_SIZE", "1")),
        max_steps=8,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(module, DataLoader(make_rows(), batch_size=8, collate_fn=collate))
