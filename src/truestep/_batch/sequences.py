"""The public `Sequences`, and what a model's configuration says about trimming its rows."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn


@dataclass(frozen=True, init=False)
class Sequences:
    """A `split` for rows of uneven length, which sorts them, groups like with like, and trims each microbatch.

    The batch is a dict of padded or of packed fields, or a list of such dicts. `microbatch` is then in tokens.

    Args:
        mask: The field that marks real tokens.
        fields: Those that run along the tokens. By default Transformers' usual names. Others go by row.
        multiple_of: A microbatch's width is rounded up to this, but never beyond the batch's.
        pack: Join a microbatch's rows into one, with `position_ids` that start again and no mask.

    >>> model = torch.nn.Embedding(10, 1)
    >>> step = Step(model, torch.optim.SGD(model.parameters(), lr=0.1), split=Sequences())
    >>> def loss_fn(microbatch):
    ...     mask = microbatch["attention_mask"]
    ...     return Mean(model(microbatch["input_ids"])[mask].square().sum(), mask.sum())
    >>> mask = torch.arange(400) < torch.tensor([[400], [5], [7]])
    >>> report = step(loss_fn, {"input_ids": torch.randint(10, (3, 400)), "attention_mask": mask})
    >>> report.count, report.microbatch
    (412, 400)
    """

    mask: str
    fields: tuple[str, ...] | None
    multiple_of: int
    pack: bool
    # The most tokens in any pass, where an adapter has turned it on by itself.
    _ceiling: int = field(default=0, repr=False, compare=False)

    def __init__(
        self,
        mask: str = "attention_mask",
        fields: Iterable[str] | None = None,
        *,
        multiple_of: int = 8,
        pack: bool = False,
    ) -> None:
        names = tuple(fields) if isinstance(fields, Iterable) and not isinstance(fields, str) else None
        if not all(isinstance(name, str) for name in (mask, *(names or ()))) or (names is None) != (fields is None):
            raise TypeError(f"mask is a field's name, and fields a list of names, not {mask!r} and {fields!r}.")
        if isinstance(multiple_of, bool) or not hasattr(multiple_of, "__index__") or multiple_of < 1:
            raise ValueError(f"multiple_of must be a whole number of 1 or more, not {multiple_of!r}.")
        if not isinstance(pack, bool):
            raise TypeError(f"pack is True or False, not {pack!r}.")
        vars(self).update(mask=mask, fields=names, multiple_of=operator.index(multiple_of), pack=pack)

    def _within(self, ceiling: int) -> Sequences:
        copy = Sequences(self.mask, self.fields, multiple_of=self.multiple_of, pack=self.pack)
        vars(copy).update(_ceiling=ceiling)
        return copy


class Refused(ValueError):
    """`Sequences` would change the result, or make the model fail. All ranks raise it, and nothing has moved."""

    # The message without its remedy.
    finding = ""


class Traits(NamedTuple):
    # Its labels are another sequence than its inputs.
    has_decoder: bool = False
    # Its rotary embedding changes above some width, which no trial below that width can show.
    goes_by_width: bool = False
    # Its attention spends nothing on the pairs of tokens that lie in different sequences of a pack.
    skips_other_sequences: bool = False


def traits_of(layers: Iterable[nn.Module]) -> Traits:
    configs = {id(config): config for layer in layers if (config := vars(layer).get("config")) is not None}.values()
    ropes = (getattr(config, name, None) for config in configs for name in ("rope_parameters", "rope_scaling"))
    kinds = {kind for rope in ropes for kind in _kinds_of_rope(rope)}
    attentions = {str(getattr(config, "_attn_implementation", "")) for config in configs}
    return Traits(
        has_decoder=any(getattr(config, "is_encoder_decoder", False) for config in configs),
        goes_by_width=any("dynamic" in kind or kind in ("longrope", "su") for kind in kinds),
        skips_other_sequences=any("flash" in each or "flex" in each for each in attentions),
    )


def _kinds_of_rope(settings: Any) -> Iterator[str]:
    """There may be settings for each kind of layer."""
    for key, value in settings.items() if isinstance(settings, Mapping) else ():
        yield from [str(value)] if key in ("rope_type", "type") else _kinds_of_rope(value)
