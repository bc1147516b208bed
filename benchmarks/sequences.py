"""Real tokens per second on real lengths: `Sequences` beside the usual ways to fine-tune, in one run.

    python benchmarks/sequences.py --plot docs/sequences.svg

Each contender trains its own copy of a small Llama on the same rows, 64 to a step. They take turns step by step. On the
CPU it uses one thread and the process's CPU clock. The first step is not timed: it gives the gradient's error against
the padded batch in float64. Later trials of `Sequences` are timed.
"""

import argparse
import copy
import functools
import json
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers
from _timing import hardware, ms, race
from torch.nn.utils.rnn import pad_sequence
from transformers.trainer_pt_utils import get_length_grouped_indices

from truestep import Sequences, Step
from truestep._batch.sequence_cutter import SequenceCutter, costs_of
from truestep._batch.token_rows import TokenRows
from truestep.integrations.transformers import causal_lm_loss

LENGTHS = json.loads((Path(__file__).parent / "data" / "lengths.json").read_text())
ROWS, VOCABULARY = 64, 2048
STOCK, BEST, OURS, IDEAL = "stock, 8 rows", "stock, best size", "Sequences", "no padding at all"


def make_model(args):
    torch.manual_seed(0)
    sizes = {"hidden_size": args.width, "intermediate_size": args.width * 11 // 4, "num_hidden_layers": args.layers}
    config = transformers.LlamaConfig(
        **sizes, vocab_size=VOCABULARY, num_attention_heads=args.width // 64, use_cache=False
    )
    return transformers.LlamaForCausalLM(config).to(args.device)


def padded(rows):
    ids = pad_sequence(rows, batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def flattened(rows):
    return transformers.DataCollatorWithFlattening()([{"input_ids": row} for row in rows])


def evened(rows):
    """As many tokens in rows of one length. It is other data, and marks what there is to gain."""
    tokens = torch.cat(rows)
    return list(tokens[: len(tokens) // len(rows) * len(rows)].view(len(rows), -1))


class Contender:
    """`windows` has each step's rows."""

    def __init__(self, model, windows):
        self.model, self.windows = copy.deepcopy(model), windows
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)
        self.optimizer.register_step_pre_hook(self._keep_first_gradient)
        self.model.register_forward_pre_hook(self._count, with_kwargs=True)
        self.gradient, self.computed = None, 0

    def _keep_first_gradient(self, *_):
        if self.gradient is None:
            self.gradient = torch.cat([param.grad.flatten().double() for param in self.model.parameters()])

    def _count(self, _, __, inputs):
        self.computed += inputs["input_ids"].numel()

    def on_device(self, batch):
        return {name: tensor.to(self.model.device) for name, tensor in batch.items()}


class Accumulating(Contender):
    """As Transformers' Trainer does it, with each loss divided by the window's count."""

    def __init__(self, model, windows, size=8, collate=padded):
        super().__init__(model, windows)
        self.size, self.collate = size, collate

    def prepare(self, rows):
        batches = [self.on_device(self.collate(rows[at : at + self.size])) for at in range(0, len(rows), self.size)]
        return functools.partial(self._step, batches, sum(len(row) - 1 for row in rows))

    def _step(self, batches, count):
        for batch in batches:
            self.model(**batch, num_items_in_batch=count).loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


class Stepping(Contender):
    def __init__(self, model, windows, **options):
        super().__init__(model, windows)
        self.step, self.loss_fn = (
            Step(self.model, self.optimizer, split=Sequences(**options)),
            causal_lm_loss(self.model),
        )

    def prepare(self, rows):
        return functools.partial(self.step, self.loss_fn, self.on_device(padded(rows)))


@dataclass
class Result:
    error: float | None
    real: int = 0
    computed: int = 0
    seconds: list[float] = field(default_factory=list)

    @property
    def speed(self):
        return self.real / sum(self.seconds)


def clock(device):
    if device == "cpu":
        return time.process_time()
    torch.accelerator.synchronize()
    return time.perf_counter()


def contenders_for(model, lengths, args):
    draw = torch.Generator().manual_seed(0)
    rows = [torch.randint(1, VOCABULARY, (length,), generator=draw) for length in lengths[: ROWS * (args.steps + 1)]]
    first, *timed = windows = [rows[at : at + ROWS] for at in range(0, len(rows), ROWS)]
    # Its sampler sorts within several steps' rows. The first step takes some of all, and the timed ones the same rows.
    grouped = []
    for pool, steps in ((rows, 1), (rows[ROWS:], len(timed))):
        order = get_length_grouped_indices([*map(len, pool)], ROWS, mega_batch_mult=len(timed), generator=draw)
        grouped += [[pool[at] for at in order[step * ROWS : (step + 1) * ROWS]] for step in range(steps)]
    return first, {
        STOCK: Accumulating(model, windows),
        **{size: Accumulating(model, windows, size) for size in args.sizes},
        "group_by_length": Accumulating(model, grouped),
        "padding-free collator": Accumulating(model, windows, collate=flattened),
        OURS: Stepping(model, windows),
        f"{OURS}, packed": Stepping(model, windows, pack=True),
        IDEAL: Accumulating(model, [*map(evened, windows)]),
    }


def measure(lengths, args):
    first, contenders = contenders_for(model := make_model(args), lengths, args)
    reference, results = Accumulating(model.double(), [], size=4), {}
    reference.prepare(first)()
    for name, each in contenders.items():
        each.prepare(each.windows[0])()
        error = float((each.gradient - reference.gradient).norm() / reference.gradient.norm())
        results[name], each.computed = Result(None if name == IDEAL else error), 0
    for index in range(1, args.steps + 1):
        for name, each in list(contenders.items())[:: (-1) ** index]:
            step, result = each.prepare(each.windows[index]), results[name]
            start = clock(args.device)
            step()
            result.seconds.append(clock(args.device) - start)
            result.real, result.computed = result.real + sum(map(len, each.windows[index])), each.computed
    by_size = {8: results[STOCK], **{size: results.pop(size) for size in args.sizes}}
    best = max(by_size, key=lambda size: by_size[size].speed)
    return {STOCK: results[STOCK], BEST: by_size[best], **results}, best


def show(name, results, best):
    print(f"\n| {name} | tokens/s | × stock | time ÷ no padding | computed ÷ real | error |\n|{' --- |' * 6}")
    for label, result in results.items():
        label += f" ({best})" * (label == BEST)
        ratios = result.speed / results[STOCK].speed, results[IDEAL].speed / result.speed, result.computed / result.real
        error = "" if result.error is None else f"{result.error:.1g}"
        print(
            f"| {label} | {result.speed:,.0f} | {' | '.join(f'{each:.2f}' for each in ratios)} | {error} |", flush=True
        )


def planning(lengths):
    """The seconds from the lengths of these rows to their microbatches, under a budget of 2,048 tokens."""
    table = TokenRows(padded([torch.ones(length, dtype=torch.int8) for length in lengths]), Sequences())
    costs = costs_of(on_cpu=True, gathers_weights=False, skips_other_sequences=False)

    def plan():
        cutter = SequenceCutter(table, Sequences(), costs, sorts=True, parts=True)
        cutter.refine(cutter.needs(2048))

    return race({"plan": plan}, rounds=5)["plan"]


def plot(by_data, path):
    import matplotlib.pyplot as plt

    plt.switch_backend("agg")
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "sequences", "font.size": 9}
    figure, axes = plt.subplots(1, len(by_data), figsize=(9, 2.7), sharey=True, squeeze=False, layout="constrained")
    for axis, (name, results) in zip(axes[0], by_data.items(), strict=True):
        gains = {label: result.speed / results[STOCK].speed for label, result in results.items()}
        colours = ["#1f6feb" if OURS in label else "#e1e4e8" if label == IDEAL else "#9aa0a6" for label in gains]
        labels = [f"{label} (changes the steps)" if label == "group_by_length" else label for label in gains]
        axis.bar_label(axis.barh(labels, gains.values(), color=colours), fmt="%.2f×", padding=3)
        axis.set(title=name, xlim=(0, 1.2 * max(gains.values())), xticks=[])
        axis.spines[["top", "right", "bottom"]].set_visible(False)
    axes[0][0].invert_yaxis()
    figure.supxlabel("real tokens per second, against accumulating 8 padded rows at a time", fontsize=9)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", nargs="+", choices=LENGTHS, default=list(LENGTHS))
    parser.add_argument("--steps", type=int, choices=range(1, 24), default=6, metavar="N", help="timed (%(default)s)")
    parser.add_argument("--sizes", nargs="*", type=int, default=[1, 2, 4], help="stock's rows, beside 8 (%(default)s)")
    parser.add_argument("--width", type=int, default=256, help="of the model, a multiple of 64 (%(default)s)")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--plot", type=Path, help="needs Matplotlib")
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(hardware(torch.device(args.device), "cpu" if args.device == "cpu" else "wall"))
    by_data = {}
    for name in args.data:
        by_data[name], best = measure(LENGTHS[name], args)
        show(name, by_data[name], best)
        print(f"\nPlanning 1,024 rows takes {ms(planning(LENGTHS[name][:1024]))} ms.")
    if args.plot:
        plot(by_data, args.plot)


if __name__ == "__main__":
    main()
