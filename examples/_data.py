"""From a text, JSON or CSV file to batches of uneven rows."""

import csv
import functools
import io
import json
import re
from pydoc_data.topics import topics

import torch


def read(path, field="text"):
    """The paragraphs of a text file, or one text from each record of the other kinds."""
    if path is None:
        return _paragraphs("\n\n".join(dict.fromkeys(topics.values())))
    readers = {".txt": _paragraphs, ".jsonl": _json, ".ndjson": _json, ".json": _json, ".csv": _table}
    if (reader := readers.get(path.suffix.lower())) is None:
        kind = f"a {path.suffix} file" if path.suffix else "a name without an ending"
        raise ValueError(f"{path} is {kind}, and --data reads .txt, .jsonl, .json and .csv. Convert or rename it.")
    try:
        content = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None
    if "\0" in content:
        raise ValueError(f"{path} is not UTF-8 text (it has null bytes). Save it as UTF-8.")
    if not (texts := [text for text in reader(content, field, path) if text.strip()]):
        raise ValueError(f"{path} is empty: it has no text to train on.")
    return texts


def _paragraphs(content, *_):
    trimmed = "\n".join(line.rstrip() for line in content.split("\n"))
    return re.split(r"\n{2,}", trimmed.strip("\n"))


def _json(content, field, path):
    """An array of records, a record on each line, or a single one. People give each of them either ending."""
    by_line = path.suffix.lower() != ".json" or re.match(r"\s*($|\{.*\}\s*\n\s*\{)", content)
    if by_line and not content.lstrip().startswith("["):
        lines = enumerate(content.split("\n"), 1)  # splitlines() would also cut at separators inside a string.
        places = ((line, f"{path}, line {number}") for number, line in lines if line.strip())
        return [_text_of(_parsed(line, where), field, where) for line, where in places]
    records = _parsed(content, path)
    if not isinstance(records, list):
        return [_text_of(records, field, path)]
    return [_text_of(record, field, f"{path}, item {number}") for number, record in enumerate(records, 1)]


def _parsed(text, where):
    try:
        return json.loads(text)
    except ValueError as error:
        raise ValueError(f"{where} is not valid JSON ({error}).") from None


def _text_of(record, field, where):
    try:
        text = record if isinstance(record, str) else record[field]
        return text.encode().decode()  # Fails on all but a string of whole characters.
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        fields = f" Its fields are {list(record)}." if isinstance(record, dict) else ""
        raise ValueError(
            f"{where} is not a JSON object with text in {field!r} ({type(error).__name__}: {error}).{fields} Name "
            "the field in --field."
        ) from None


def _table(content, field, path):
    """Its delimiter is the one under which the first row names the column."""
    csv.field_size_limit(max(len(content), csv.field_size_limit()))
    first = content.strip().partition("\n")[0][:200]
    for delimiter in ",;\t":
        rows = csv.reader(
            io.StringIO(content), delimiter=delimiter, skipinitialspace=f"{delimiter} " in first, strict=True
        )
        filled = (row for row in rows if any(cell.strip() for cell in row))
        names = []
        try:
            names = [name.strip() for name in next(filled, [field])]
            if field not in names:
                names = [field if name.casefold() == field.casefold() else name for name in names]
            if names.count(field) == 1:
                return [_cell(row, names, field, f"{path}, line {rows.line_num}") for row in filled]
        except csv.Error as error:
            if field in names:
                raise ValueError(
                    f"{path}, line {rows.line_num} is not valid CSV ({error}). Check its quotes."
                ) from None
    raise ValueError(f"{path} needs one column {field!r} in its first row, which is {first!r}. Name it in --field.")


def _cell(row, names, field, where):
    if len(row) < len(names) or any(cell.strip() for cell in row[len(names) :]):
        raise ValueError(f"{where} has {len(row)} cells and the header {len(names)}. Put its text in double quotes.")
    return row[names.index(field)]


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
    """Padding is on the right, where a causal model does not look, so only `Sequences` needs the mask."""
    ids = torch.full((len(rows), max(map(len, rows), default=2)), -100)
    for index, row in enumerate(rows):
        ids[index, : len(row)] = torch.tensor(row)
    tokens, labels = ids[:, :-1].clamp(min=0).to(device), ids[:, 1:].to(device)
    return {"tokens": tokens, "labels": labels, "mask": labels != -100, "width": labels.size(1)}
