"""Train a small byte-level transformer through a few corrupted batches under each policy, and plot what happens.

python benchmarks/spikes.py
"""

import argparse
import logging
import statistics
from pydoc_data.topics import topics

import matplotlib.pyplot as plt
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from truestep import Mean, Step, policies

LENGTH, ROWS, WIDTH, STEPS, EVERY = 48, 16, 64, 400, 4
CORRUPTED = (200, 201, 260, 320, 321, 322)
RUNS = {
    "no clip": {},
    "fixed clip at 1": {"clip": 1.0},
    "ZClip": {"clip": policies.ZClip()},
    "AdaGC": {"clip": policies.AdaGC()},
    "fixed clip and Spikes": {"clip": 1.0, "skip": policies.Spikes()},
}
CLEAN = "fixed clip, nothing corrupted"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.place, self.head = nn.Embedding(256, WIDTH), nn.Embedding(LENGTH, WIDTH), nn.Linear(WIDTH, 256)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0, batch_first=True, norm_first=True)
            for _ in range(2)
        )

    def forward(self, rows):
        x, mask = self.embed(rows[:, :-1]) + self.place.weight, nn.Transformer.generate_square_subsequent_mask(LENGTH)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        targets = rows[:, 1:].flatten()
        return Mean(cross_entropy(self.head(x).flatten(0, 1), targets, reduction="sum"), len(targets))


def sample(text, rows, generator):
    starts = torch.randint(len(text) - LENGTH, (rows, 1), generator=generator)
    return text[starts + torch.arange(LENGTH + 1)]


def train(text, held_out, options, corrupted, seed):
    """The held-out loss before every few steps, and at the end."""
    torch.manual_seed(seed)
    model, generator = Model(), torch.Generator().manual_seed(seed)
    step, losses = Step(model, torch.optim.AdamW(model.parameters(), lr=3e-3), **options), []
    for index in range(STEPS + 1):
        if index % EVERY == 0:
            losses.append(step.evaluate(lambda rows: {"loss": model(rows)}, held_out)["loss"])
        batch = sample(text, ROWS, generator)
        # One byte over and over, as a damaged file holds.
        step(model, torch.full_like(batch, 255 - index % 3) if index in corrupted else batch)
    return losses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", default="docs/spikes.png")
    arguments = parser.parse_args()
    logging.getLogger("truestep").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    texts = [torch.tensor(list(text.encode())) for text in dict.fromkeys(topics.values())]
    text = torch.cat([text for index, text in enumerate(texts) if index % 10])
    held_out = sample(torch.cat(texts[::10]), 48, torch.Generator().manual_seed(0))

    steps, first = range(0, STEPS + 1, EVERY), CORRUPTED[0] // EVERY - 5
    _, axes = plt.subplots(figsize=(8, 4), layout="constrained")
    print("| run | final held-out loss | range over seeds | largest rise |\n| --- | --- | --- | --- |")
    for name, options in {CLEAN: RUNS["fixed clip at 1"], **RUNS}.items():
        runs = [train(text, held_out, options, () if name == CLEAN else CORRUPTED, s) for s in range(arguments.seeds)]
        mean, finals = [statistics.fmean(values) for values in zip(*runs, strict=True)], [run[-1] for run in runs]
        rise = max(loss - min(mean[: index + 1]) for index, loss in enumerate(mean))
        print(f"| {name} | {mean[-1]:.3f} | {min(finals):.3f} to {max(finals):.3f} | {rise:.3f} |", flush=True)
        axes.plot(steps[first:], mean[first:], label=name, **({"color": "black", "ls": ":"} if name == CLEAN else {}))
    axes.vlines(CORRUPTED, *axes.get_ylim(), color="0.85", zorder=0, label="corrupted batch")
    axes.set(xlabel="step", ylabel=f"held-out loss, mean of {arguments.seeds} seeds")
    axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    plt.savefig(arguments.plot, dpi=100)


if __name__ == "__main__":
    main()
