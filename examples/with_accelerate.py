"""A Step on what Accelerate prepares. It replaces accumulate(), backward(), the clip and the optimizer's step.

torchrun --nproc-per-node 2 examples/with_accelerate.py
"""

import torch
from _tiny_lm import collate, make_model, make_rows
from accelerate import Accelerator
from torch.utils.data import DataLoader

from truestep import Step
from truestep.integrations.transformers import causal_lm_loss

accelerator = Accelerator(mixed_precision="bf16", cpu=not torch.cuda.is_available())
model = make_model()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
loader = DataLoader(make_rows(), batch_size=8, collate_fn=collate)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

step, loss_fn = Step(model, optimizer, clip=1.0), causal_lm_loss(model)
for batch in loader:
    report = step(loss_fn, batch)
    accelerator.print(f"loss {report.loss:.3f}  norm {report.grad_norm:.3f}  tokens {report.count}")
