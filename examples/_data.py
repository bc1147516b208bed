"""From a text or JSON Lines file to batches of uneven rows."""

import functools
import json
import re
from pydoc_data.topics import topics

import torch


def read(path, field="text"):
    """The paragraphs of a text file, or one text from each line of a JSON Lines file."""
    if path is None:
        return _paragraphs("\n\n".join(dict.fromkeys(topics.values())))
    try:
        content = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        lines = enumerate(content.split("\n"), 1)  # splitlines() would also cut at separators inside a string.
        texts = [_text_of(line, field, f"{path}, line {number}") for number, line in lines if line.strip()]
    else:
        texts = _paragraphs(content)
    if not (texts := [text for text in texts if text.strip()]):
        raise ValueError(f"{path} is empty: it has no text to train on.")
    return texts


def _paragraphs(content):
    trimmed = "\n".join(line.rstrip() for line in content.split("\n"))
    return re.split(r"\n{2,}", trimmed.strip("\n"))


def _text_of(line, field, where):
    try:
        return json.loads(line)[field].encode().decode()  # Fails on all but a string of whole characters.
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(
            f"{where} is not a JSON object with text in {field!r} ({type(error).__name__}: {error}). Give each line "
            "one object, and name its field in --field."
        ) from None


def tokenize(texts, tokenizer, length):
    """Rows of up to `length` inputs and one token more. They overlap by that token, so each is predicted once."""
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    encoded = [ids + end for ids in tokenizer(texts, split_special_tokens=True, verbose=False)["input_ids"]]
    rows = [ids[start : start + length + 1] for ids in encoded for start in range(0, len(ids) - 1, length)]
    if not rows:
        raise ValueError("No text is longer than one token, so there is nothing to predict.")
    return rows


def batch(rows, step, size, seed):
    """The global batch of a step. It depends on neither the layout nor the steps before."""
    places = (divmod(position, len(rows)) for position in range(step * size, (step + 1) * size))
    return [rows[_order(len(rows), seed, epoch)[index]] for epoch, index in places]


@functools.lru_cache(maxsize=1)
def _order(count, seed, epoch):
    return torch.randperm(count, generator=torch.Generator().manual_seed(hash((seed, epoch)))).tolist()


def padded(rows, device):
    """Padding is on the right, where a causal model does not look, so no attention mask is needed."""
    ids = torch.full((len(rows), max(map(len, rows), default=2)), -100)
    for index, row in enumerate(rows):
        ids[index, : len(row)] = torch.tensor(row)
    return {"tokens": ids[:, :-1].clamp(min=0).to(device), "labels": ids[:, 1:].to(device)}
