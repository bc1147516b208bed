"""examples/embeddings.py on two ranks, beside one process."""

import pytest
import torch
from finetuning import WORDS, make_model, steps
from safetensors.torch import load_file

from harness.ranks import run


def train(home, out):
    import embeddings

    torch.set_num_threads(1)
    places = {"out": home / out, "model": home / "model", "data": home / "rows.txt"}
    embeddings.main([f"--{name}={value}" for name, value in (places | {"batch": 21, "lr": 1e-3}).items()])


@pytest.mark.slow
def test_two_ranks_train_as_one_process_does(tmp_path):
    import transformers

    make_model(tmp_path / "model", "bert", intermediate_size=16)
    transformers.AutoTokenizer.from_pretrained(tmp_path / "model", pad_token="<end>").save_pretrained(
        tmp_path / "model"
    )
    picked = torch.randint(len(WORDS), (600,), generator=torch.Generator().manual_seed(0))
    (tmp_path / "rows.txt").write_text(" ".join(WORDS[at] for at in picked))
    for world in (1, 2):
        run(world, train, tmp_path, str(world), frameworks=True, timeout=200)
    alone, together = ([(each["loss"], each["grad_norm"]) for each in steps(tmp_path / out)] for out in "12")
    assert len(alone) == 3
    torch.testing.assert_close(together, alone, rtol=1e-4, atol=0)
    assert load_file(tmp_path / "2" / "model.safetensors")
