"""Gradient accumulation and clipping as Lightning's documentation has them. Lightning starts the second rank."""

import sys

import lightning
import plain_model
import torch


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = plain_model.build()

    def training_step(self, batch):
        tokens, labels, multiplier = batch
        return plain_model.loss(self.model(tokens), labels) * multiplier.mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


def main(argv):
    devices = 2 if "--ddp" in argv else 1
    rows = plain_model.dataset("--uneven" in argv, "--short" in argv, "--nan" in argv)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=devices,
        strategy="ddp" if devices > 1 else "auto",
        max_epochs=1,
        precision="bf16-mixed" if "--bf16" in argv else "32-true",
        accumulate_grad_batches=2,
        gradient_clip_val=0.1 if "--clip" in argv else None,
        use_distributed_sampler=False,
        barebones=True,
    )
    loader = torch.utils.data.DataLoader(rows[trainer.global_rank :: devices], batch_size=4 // devices)
    trainer.fit(Module(), loader)


if __name__ == "__main__":
    main(sys.argv[1:])
