"""A small language model and its data, for the scripts beside this one. None of them knows of the checker."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

VOCABULARY, WIDTH, LENGTH, ROWS = 37, 16, 9, 8


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        # The gradient of the keys' bias is zero but for rounding, which Adam blows up to a full step.
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.dropout = dropout

    def forward(self, hidden):
        hidden = hidden + scaled_dot_product_attention(*self.qkv(self.norm(hidden)).chunk(3, -1), is_causal=True)
        return hidden + nn.functional.dropout(self.down(nn.functional.gelu(self.up(hidden))), self.dropout)


def build(seed=0, dropout=0.0, tied=False):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), Block(dropout), Block(dropout), nn.Linear(WIDTH, VOCABULARY))
    if tied:
        model[3].weight = model[0].weight
    return model


def rows(index, uneven=False):
    """Tokens and labels of a global batch. If `uneven`, the first half of the rows has few labels."""
    tokens = torch.randint(VOCABULARY, (ROWS, LENGTH + 1), generator=torch.Generator().manual_seed(index))
    labels = tokens[:, 1:].clone()
    if uneven:
        labels[: ROWS // 2, 2:] = -100
    return tokens[:, :-1].contiguous(), labels


def dataset(uneven=False, short=False, nan=False):
    """Three global batches, row by row, with a multiplier of the loss. If `short`, the last is half full."""
    every = [
        (tokens, labels, torch.tensor(torch.nan if nan and index == 1 else 1.0))
        for index in range(3)
        for tokens, labels in zip(*rows(index, uneven), strict=True)
    ]
    return every[: -ROWS // 2] if short else every


def loss(logits, labels, reduction="mean"):
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction=reduction)
