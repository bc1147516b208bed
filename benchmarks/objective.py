"""What `objective=` costs in time and memory, on a small BERT with in-batch negatives.

    python benchmarks/objective.py

Each contender trains its own copy on the same pairs, on one thread, and they take turns. The first step is not timed:
it gives the gradient's error against the cached loss in float64. It needs truestep[sentence-transformers].
"""

import argparse
import copy
import json
from pathlib import Path

import _timing
import torch
import transformers
from clip_cases import peak_memory
from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss
from torch import nn
from torch.nn.functional import cross_entropy, normalize

from truestep import Cat, Sequences, Step

LENGTHS = json.loads((Path(__file__).parent / "data" / "lengths.json").read_text())
VOCABULARY, LONGEST = 2048, 256
PLAIN, CACHED, OURS = "plain accumulation (another loss)", "sentence-transformers' cached loss", "objective="


class Encoder(nn.Module):
    """It takes and returns what a module of sentence-transformers does."""

    def __init__(self, width, layers):
        super().__init__()
        sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
        sizes |= {
            "num_attention_heads": max(width // 64, 1),
            "max_position_embeddings": LONGEST,
            "vocab_size": VOCABULARY,
        }
        config = transformers.BertConfig(**sizes, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
        self.bert = transformers.BertModel(config, add_pooling_layer=False)

    def forward(self, features):
        mask = features["attention_mask"]
        hidden = self.bert(features["input_ids"], mask).last_hidden_state
        return {"sentence_embedding": (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)}


def make_texts(lengths):
    """The queries, and then their passages."""
    lengths = torch.tensor(lengths).clamp(max=LONGEST)
    mask = (torch.arange(lengths.max()) < lengths[:, None]).long()
    return {"input_ids": torch.randint(1, VOCABULARY, mask.shape) * mask, "attention_mask": mask}


def parts_of(texts, rows):
    return [dict(zip(texts, part, strict=True)) for part in zip(*(f.split(rows) for f in texts.values()), strict=True)]


def contrast(whole):
    queries, passages = normalize(whole["texts"]).chunk(2)
    return cross_entropy(20 * queries @ passages.T, torch.arange(len(queries)))


def by_hand(backward):
    def build(model, optimizer, rows):
        def step(texts):
            backward(model, texts, rows)
            optimizer.step()
            optimizer.zero_grad()

        return step

    return build


@by_hand
def accumulating(model, texts, rows):
    for part in parts_of(texts, rows):
        contrast({"texts": model(part)["sentence_embedding"]}).backward()


@by_hand
def caching(model, texts, rows):
    columns = parts_of(texts, len(texts["input_ids"]) // 2)
    CachedMultipleNegativesRankingLoss(model, mini_batch_size=rows)(columns, None).backward()


def stepping(**options):
    def build(model, optimizer, rows):
        step = Step(model, optimizer, **{"microbatch": rows} | options)
        return lambda texts: step(lambda t: {"texts": Cat(model(t)["sentence_embedding"])}, texts, objective=contrast)

    return build


def start(build, model, texts, rows):
    """Returns its step on a copy of the model, and the gradient of the first call."""
    model, found = copy.deepcopy(model), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    step = build(model, optimizer, rows)
    with optimizer.register_step_pre_hook(
        lambda *_: found.extend(p.grad.flatten().double() for p in model.parameters())
    ):
        step(texts)
    return step, torch.cat(found)


def compare(title, contenders, model, texts, args):
    _, wanted = start(caching, copy.deepcopy(model).double(), texts, args.rows)
    started = {name: start(build, model, texts, args.rows) for name, build in contenders.items()}
    rivals = {name: lambda step=step: step(texts) for name, (step, _) in started.items()}
    times, rows = _timing.laps(rivals, args.rounds, args.clock), []
    for name, (_, gradient) in started.items():
        error = "" if name == PLAIN else f"{(gradient - wanted).norm() / wanted.norm():.0e}"
        ratios = [_timing.ratio(times[name], times[other]) for other in (PLAIN, CACHED) if other in times]
        rows.append([name, _timing.ms(min(times[name])), *ratios, error])
    against = ["÷ plain"] * (PLAIN in times) + ["÷ cached"]
    _timing.print_table(title, ["step", "ms", *against, "error"], rows)


def show_memory(model, args):
    rows, cpu = [], torch.device("cpu")
    for pairs in (args.pairs, 10 * args.pairs):
        texts = make_texts([args.length] * 2 * pairs)
        step, _ = start(stepping(), model, parts_of(texts, 2 * args.rows)[0], args.rows)
        values = torch.randn(2 * pairs, args.width, requires_grad=True)
        alone = peak_memory(lambda: contrast({"texts": values.clone()}).backward(), cpu)  # noqa: B023
        peak = peak_memory(lambda: step(texts), cpu)  # noqa: B023
        rows.append([f"{pairs:,}", *map(_timing.size, (peak, values.nbytes, alone))])
    _timing.print_table("Peak memory", ["pairs", "of the step", "the embeddings", "the objective alone"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pairs", type=int, default=64, help="in a step (%(default)s)")
    parser.add_argument("--rows", type=int, default=32, help="texts in a microbatch (%(default)s)")
    parser.add_argument("--length", type=int, default=32, help="of texts that are all alike (%(default)s tokens)")
    parser.add_argument("--data", choices=LENGTHS, default="code_alpaca", help="for real lengths (%(default)s)")
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    _timing.add_clock(parser)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(_timing.hardware(clock=args.clock))
    model = nn.Sequential(Encoder(args.width, args.layers))
    even, real = make_texts([args.length] * 2 * args.pairs), make_texts(LENGTHS[args.data][: 2 * args.pairs])
    compare(f"{args.length} tokens each", {PLAIN: accumulating, CACHED: caching, OURS: stepping()}, model, even, args)
    # No microbatch may hold more tokens than the cached loss's largest.
    sorting = stepping(split=Sequences(), microbatch=args.rows * real["input_ids"].size(1))
    compare(f"The lengths of {args.data}", {CACHED: caching, f"{OURS} with Sequences": sorting}, model, real, args)
    show_memory(model, args)


if __name__ == "__main__":
    main()
