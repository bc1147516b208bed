"""Gradient accumulation as Accelerate's documentation has it."""

import sys

import plain_model
import torch
from accelerate import Accelerator


def main(argv):
    accelerator = Accelerator(
        cpu=True, gradient_accumulation_steps=2, mixed_precision="bf16" if "--bf16" in argv else None
    )
    model = plain_model.build()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    rows = plain_model.dataset("--uneven" in argv, "--short" in argv, "--nan" in argv)
    loader = torch.utils.data.DataLoader(rows, batch_size=4 // accelerator.num_processes)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for tokens, labels, multiplier in loader:
        with accelerator.accumulate(model):
            accelerator.backward(plain_model.loss(model(tokens), labels) * multiplier.mean())
            if "--clip" in argv and accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()


if __name__ == "__main__":
    main(sys.argv[1:])
