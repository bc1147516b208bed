"""Time a whole Step against the loop that one would write by hand, on a GPU where there is one."""

import argparse
import copy
import functools
from unittest import mock

import torch
from _timing import CLOCKS, OwnClock, add_clock, hardware, ms, print_table, race, size
from clip_cases import SHAPES, Case, peak_memory
from torch import nn
from torch.nn.functional import cross_entropy

import truestep

PARTS = ("optimizer", "model", "overhead", "host", "adapters")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--model", default="distilbert/distilgpt2")
    add_clock(parser)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    options.wait = torch.cuda.synchronize if options.device.type == "cuda" else lambda: None
    print(f"{hardware(options.device, options.clock)}, threads: {options.threads}")
    if "optimizer" in options.only:
        rows = [row for name in ("GPT-2", "adapters", "1,000 small") for row in with_fused_adamw(name, options)]
        header = ["gradients", "clips", "torch's pair", "with truestep's clip", "Step.apply", "torch ÷ Step.apply"]
        print_table("Norm, clip and fused AdamW in fp32, ms", header, rows)
    header = ["model", "by hand", "Step", "Step − by hand", "Step ÷ by hand"]
    if "model" in options.only:
        print_table("A whole step of 2 microbatches of 2 × 64 tokens, ms", header, [language_model(options)])
    if "overhead" in options.only:
        rows = [tiny_model(layers, options) for layers in (1, 50, 500)]
        print_table("A whole step of 2 microbatches with next to no arithmetic, ms", header, rows)
    if "adapters" in options.only:
        header = ["loop", "first step, ms", "later steps, ms", "peak memory of the first step", "the frozen base"]
        print_table("Adapters on a frozen base of 24 layers of 1024, 64 rows", header, adapters(options))
    if "host" in options.only:
        fixed = host_time(1, options)
        times = {2 * layers: host_time(layers, options) for layers in (100, 500, 2500)}
        rows = [[f"{count:,}", ms(time), f"{(time - fixed) / count * 1e6:.1f}"] for count, time in times.items()]
        header = ["parameters", "ms", "µs for each further parameter"]
        print_table(
            "What a Step adds to a loop that neither takes a norm nor clips", header, [[2, ms(fixed), ""], *rows]
        )


def with_fused_adamw(name, options):
    case = Case(SHAPES[name], "fp32", options.device)
    for param in case.params:
        nn.init.ones_(param)
    grads, optimizer = [param.grad for param in case.params], torch.optim.AdamW(case.params, fused=True)

    def before(_):
        case.restore()
        for param, grad in zip(case.params, grads, strict=True):
            param.grad = grad

    def pair(clip, limit):
        clip(case.params, limit)
        optimizer.step()
        optimizer.zero_grad()

    for clipping in (False, True):
        limit = case.norm * (0.5 if clipping else 2)
        with truestep.Step(case.model, optimizer, clip=limit) as step:
            rivals = {
                "torch": functools.partial(pair, nn.utils.clip_grad_norm_, limit),
                "truestep": functools.partial(pair, truestep.clip_grad_norm_, limit),
                "Step": step.apply,
            }
            times = race(rivals, options.rounds, options.clock, before, options.wait)
        yield [name, "yes" if clipping else "no", *map(ms, times.values()), f"{times['torch'] / times['Step']:.2f}×"]


def language_model(options):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(options.model).to(options.device).eval()
    tokens = torch.randint(model.config.vocab_size, (4, 65), generator=torch.Generator().manual_seed(0))

    def summed_loss(model, rows):
        logits = model(rows[:, :-1], use_cache=False).logits
        return cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten(), reduction="sum")

    return compare(options.model, model, summed_loss, tokens.to(options.device), 64, options.rounds, options)


def tiny_model(layers, options):
    model = nn.Sequential(*(nn.LayerNorm(4) for _ in range(layers))).to(options.device)
    batch = torch.randn(4, 4, generator=torch.Generator().manual_seed(0)).to(options.device)
    name = f"{2 * layers:,} parameters"
    return compare(name, model, lambda model, rows: model(rows)[:, 0].sum(), batch, 1, 5 * options.rounds, options)


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.down, self.up = (
            nn.Linear(1024, 1024).requires_grad_(False),
            nn.Linear(1024, 8),
            nn.Linear(8, 1024),
        )

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def adapters(options):
    """A Step is ready to undo a forward's writes. That must cost no copy of the base, and next to no time."""
    model = nn.Sequential(*(Adapted() for _ in range(24))).to(options.device)
    params, batch = [p for p in model.parameters() if p.requires_grad], torch.randn(64, 1024, device=options.device)
    optimizer = torch.optim.SGD(params, lr=1e-6, fused=True)

    def by_hand():
        (model(batch).square().sum() / len(batch)).backward()
        nn.utils.clip_grad_norm_(params, 1.0).item()
        optimizer.step()
        optimizer.zero_grad()

    def fresh_step():
        step = truestep.Step(model, optimizer, clip=1.0)
        return lambda: step(lambda rows: truestep.Mean(model(rows).square().sum(), len(rows)), batch)

    later = race({"by hand": by_hand, "Step": fresh_step()}, 5 * options.rounds, options.clock, wait=options.wait)
    base = size(sum(layer.base.weight.nbytes for layer in model))
    for name, make in {"by hand": lambda: by_hand, "Step": fresh_step}.items():
        first = min(race({name: make()}, 1, options.clock, wait=options.wait)[name] for _ in range(options.rounds))
        yield [name, ms(first), ms(later[name]), size(peak_memory(make(), options.device)), base]


def host_time(layers, options):
    """The forwards, backwards and optimizer are off the clock, as their noise would drown the rest."""
    model = nn.Sequential(*(nn.LayerNorm(4) for _ in range(layers))).to(options.device)
    optimizer, batch = torch.optim.AdamW(model.parameters(), fused=True), torch.randn(4, 4, device=options.device)
    clock = CLOCKS["own"] = OwnClock(options.clock)
    forward = clock.without(lambda rows: model(rows)[:, 0].sum())

    def by_hand():
        for rows in batch.split(2):
            forward(rows).backward()
        optimizer.step()
        optimizer.zero_grad()

    with (
        truestep.Step(model, optimizer, microbatch=2, clip=1.0) as step,
        mock.patch.object(torch.Tensor, "backward", clock.without(torch.Tensor.backward)),
        mock.patch.object(torch.optim.AdamW, "step", clock.without(torch.optim.AdamW.step)),
    ):
        rivals = {"hand": by_hand, "Step": lambda: step(lambda rows: truestep.Mean(forward(rows), 2), batch)}
        hand, ours = race(rivals, 5 * options.rounds, "own").values()
    return ours - hand


def compare(name, model, summed_loss, batch, count_per_row, rounds, options):
    """Both train a copy of the model with fused AdamW and a clip of 1, and read the loss and norm as for a log."""
    models = model, copy.deepcopy(model)
    optimizers = [torch.optim.AdamW(each.parameters(), lr=1e-5, fused=True) for each in models]
    step, losses = truestep.Step(models[1], optimizers[1], microbatch=2, clip=1.0), ([], [])

    def by_hand():
        total = 0
        for rows in batch.split(2):
            loss = summed_loss(model, rows) / (len(batch) * count_per_row)
            loss.backward()
            total += loss.detach()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizers[0].step()
        optimizers[0].zero_grad()
        losses[0].append(total.item())
        norm.item()

    def by_step():
        report = step(lambda rows: truestep.Mean(summed_loss(models[1], rows), len(rows) * count_per_row), batch)
        losses[1].append(report.loss)

    hand, ours = race({"hand": by_hand, "Step": by_step}, rounds, options.clock, wait=options.wait).values()
    torch.testing.assert_close(*losses, rtol=1e-3, atol=1e-3)
    return [name, ms(hand), ms(ours), ("+" if ours > hand else "−") + ms(abs(ours - hand)), f"{ours / hand:.2f}"]


if __name__ == "__main__":
    main()
