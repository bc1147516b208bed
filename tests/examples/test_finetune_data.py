"""The example's reader, on files as people save them."""

import importlib
from collections import Counter

import pytest
from finetuning import make_model

_data = importlib.import_module("_data")  # Importing finetuning has put examples/ on the path.

TEXTS = ["Café au lait,\n  twice.", "One\u2028line."]
CLEAN = {
    "rows.txt": "Café au lait,\n  twice.\n\nOne\u2028line.\n",
    "rows.JSONL": '{"text": "Café au lait,\\n  twice.", "id": 1}\n\n{"text": "One\u2028line."}\n',
    "lines.json": '{"text": "Café au lait,\\n  twice."}\n{"text": "One\u2028line."}\n',
    "array.jsonl": '["Café au lait,\\n  twice.", "One\u2028line."]\n',
    "array.json": '[\n  {"text": "Café au lait,\\n  twice.", "id": 1},\n\n  "One\u2028line."\n]\n',
}
SAVED = {
    "clean": lambda text: text,
    "byte order mark": lambda text: "\ufeff" + text,
    "windows": lambda text: text.replace("\n", "\r\n"),
    "no last newline": str.rstrip,
    "blank lines": lambda text: "\n \n" + text.replace("\n\n", "\n\t\n\n") + "\n\n",
    "trailing spaces": lambda text: text.replace("\n", "  \n"),
}


@pytest.mark.parametrize("how", SAVED)
@pytest.mark.parametrize("name", CLEAN)
def test_the_way_a_file_was_saved_does_not_matter(tmp_path, name, how):
    (tmp_path / name).write_bytes(SAVED[how](CLEAN[name]).encode())
    assert _data.read(tmp_path / name) == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "is empty"),
        ("a.jsonl", b'{"text": " "}', "is empty"),
        ("a.txt", "tea\ncafé".encode("cp1252"), "not UTF-8.*position 7"),
        ("a.txt", "tea".encode("utf-16"), "not UTF-8"),
        ("a.json", b'[{"text": "tea"}, {"body": "tea"}]', r"item 2 is not a JSON object.*fields are \['body'\]"),
        ("a.json", b'[{"text": "tea"},\n', "not valid JSON.*line 2"),
        ("a.json", b"[]", "is empty"),
        ("a.csv", b"id,body\n1,tea", "needs one column 'text'.*'id,body'.*--field"),
        ("a.csv", b"id,text\n1,tea\n2,tea, milk", "line 3 has 3 cells and the header 2"),
        ("a.csv", b'text\n"tea\nmilk', "not valid CSV"),
        ("a.csv", b"text\n", "is empty"),
        ("a.parquet", b"PAR1", r"is a \.parquet file, and --data reads \.txt"),
        ("a.jsonl", b'{"text": "tea"}\n\n{"text": "tea"},', "line 3 is not valid JSON.*Extra data.*column 16"),
        ("a.jsonl", b'{"body": "tea"}', "KeyError: 'text'.*--field"),
        ("a.jsonl", b'{"text": null}', "with text in 'text'.*NoneType"),
        ("a.jsonl", rb'{"text": "tea \ud83d"}', "surrogates not allowed"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        _data.read(tmp_path / name)


@pytest.mark.parametrize("how", ["clean", "byte order mark", "windows", "no last newline"])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_table(tmp_path, delimiter, how):
    table = '"id"| Text \n1|"Café au lait,\n  twice."\n\n|\n2|\n3|One\u2028line.\n4|' + "long " * 40_000 + "text\n"
    (tmp_path / "a.csv").write_bytes(SAVED[how](table.replace("|", delimiter)).encode())
    assert _data.read(tmp_path / "a.csv") == [*TEXTS, "long " * 40_000 + "text"]


def test_a_table_with_spaces_after_its_commas(tmp_path):
    (tmp_path / "a.csv").write_text('id, text\n1, "Tea, twice."\n2, Milk\n')
    assert _data.read(tmp_path / "a.csv") == ["Tea, twice.", "Milk"]


def test_another_field(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "no", "body": "yes"}')
    assert _data.read(tmp_path / "a.jsonl", "body") == ["yes"]


def test_the_default_text_is_uneven():
    assert len(set(map(len, _data.read(None)))) > 100


def test_every_token_is_predicted_once_and_text_stays_text(tmp_path):
    from transformers import AutoTokenizer

    make_model(tmp_path, "gpt2")
    rows = _data.tokenize(["w1 w2 w3 w4 w5", "w6 <end>"], AutoTokenizer.from_pretrained(tmp_path), length=3)
    assert rows == [[1, 2, 3, 4], [4, 5, 46], [6, 45, 45, 45], [45, 46]]
    batch = _data.padded(rows[:2], "cpu")
    assert batch["labels"].tolist() == [[2, 3, 4], [5, 46, -100]]
    assert batch["tokens"].tolist() == [[1, 2, 3], [4, 5, 46]]


def test_each_epoch_takes_each_row_once():
    taken = [row for step in range(5) for row in _data.batch(range(10), step, 4, seed=1)]
    assert Counter(taken[:10]) == Counter(taken[10:]) == Counter(range(10))
    assert taken[:10] != taken[10:]
