"""A randomly initialised Llama and rows of uneven length, so that the framework examples download nothing."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

PAD = 0


def make_model():
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2, use_cache=False))


def make_rows(count=128):
    """Each row counts upwards, for 3 to 12 tokens."""
    return [torch.arange(3 + row % 10) + 1 + row * 7 % 19 for row in range(count)]


def collate(rows):
    tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PAD)
    return {"input_ids": tokens, "attention_mask": tokens != PAD, "labels": tokens.masked_fill(tokens == PAD, -100)}
