"""The parts of truestep's Trainer. Only `hooks` and `evaluation` import Transformers."""
