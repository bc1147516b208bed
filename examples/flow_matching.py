"""Flow matching with a policy-gradient term, under FSDP2: two losses with different denominators, and metrics.

    torchrun --nproc-per-node 2 examples/flow_matching.py

The model learns the velocity that carries noise to points on a ring. Some rows also take one noisy step from noise
to a sample, and are rewarded for landing far to the right.
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from truestep import Max, Mean, Min, Step, Sum

STEPS, ROWS, EXPLORATION, POLICY_WEIGHT = 20, 63, 0.5, 0.1


class Velocity(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(3, 32), nn.SiLU(), nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, 2))

    def forward(self, points, time):
        return self.layers(torch.cat([points, time], dim=1))


def make_batch(seed):
    """All that is random is drawn here, for each row, so that the step is the same however the rows are split."""
    generator = torch.Generator().manual_seed(seed)
    turn, time, draw = torch.rand(3, ROWS, 1, generator=generator)
    noise, exploration = torch.randn(2, ROWS, 2, generator=generator)
    data = 2 * torch.cat([torch.cos(turn * 2 * torch.pi), torch.sin(turn * 2 * torch.pi)], dim=1)
    return {"data": data, "noise": noise, "time": time, "exploration": exploration, "explores": draw[:, 0] < 0.3}


def terms(model, batch):
    """For each row: the velocity's squared error, the policy's loss, and the reward."""
    data, noise, time = batch["data"], batch["noise"], batch["time"]
    errors = (model((1 - time) * noise + time * data, time) - (data - noise)).square().sum(1)
    centre = noise + model(noise, torch.zeros_like(time))
    sample = (centre + EXPLORATION * batch["exploration"]).detach()
    log_likelihood = -(sample - centre).square().sum(1) / (2 * EXPLORATION**2)
    reward, baseline = sample[:, 0], centre[:, 0].detach()
    return errors, -(reward - baseline) * log_likelihood, reward


def train(model, step, share):
    # Each term has its own denominator, taken over the whole batch before it is split.
    rows, explorers = step.layout.sum(len(share["data"])), step.layout.sum(share["explores"].sum()).clamp(min=1)

    def loss_fn(microbatch):
        errors, policy, reward = terms(model, microbatch)
        chosen = microbatch["explores"]
        loss = errors.sum() / rows + POLICY_WEIGHT * policy[chosen].sum() / explorers
        return Sum(loss), {
            "flow": Mean(errors.sum(), len(errors)),
            "reward": Mean(reward[chosen].sum(), chosen.sum()),
            "lowest_reward": Min(reward[chosen]),
            "largest_error": Max(errors),
            "explorers": Sum(chosen.sum()),
        }

    return step(loss_fn, share)


def main(device="cpu"):
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    model = Velocity().to(device)
    for module in (*model.layers[::2], model):
        fully_shard(module, mesh=mesh)
    step = Step(model, torch.optim.AdamW(model.parameters(), lr=0.01), clip=1.0, microbatch=16)
    for index in range(STEPS):
        share = {name: rows[dist.get_rank() :: mesh.size()].to(device) for name, rows in make_batch(index).items()}
        report = train(model, step, share)
        if dist.get_rank() == 0:
            shown = {"loss": report.loss, "norm": report.grad_norm, **report.metrics}
            print("  ".join(f"{name} {value:.3g}" for name, value in shown.items()))
    return model, report


if __name__ == "__main__":
    if on_gpus := torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpus else "gloo")
    main("cuda" if on_gpus else "cpu")
    dist.destroy_process_group()
