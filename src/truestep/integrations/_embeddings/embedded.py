"""Running a loss of sentence-transformers on embeddings that exist already, where it would call the model."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
from sentence_transformers.base.losses.gradcache import CachedLossMixin
from sentence_transformers.base.losses.merged_forward import column_merging_disabled, embed_columns
from sentence_transformers.base.model import BaseModel
from sentence_transformers.sentence_transformer.losses import CachedGISTEmbedLoss
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.checkpoint import checkpoint

from truestep._compat import patch, wrap
from truestep.integrations._embeddings.columns import Columns, cut
from truestep.integrations._embeddings.leftovers import Leftovers, NotOnEmbeddings

_EMBEDDING = "sentence_embedding"
# What a loss may ask of the model without changing what it embeds.
_HARMLESS = ("get_", "similarity", "preprocess", "tokenize", "device", "dtype", "training", "parameters", "named_param")


class _Withheld:
    """In place of the model's other outputs, so that a loss cannot take them for absent."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *_: object) -> NoReturn:
        raise NotOnEmbeddings(f"reads '{self._name}'")

    __getattr__ = __getitem__ = __iter__ = __bool__ = __len__ = _refuse


def embed(model: nn.Module, columns: Columns, outputs: set[str], leftovers: Leftovers) -> list[torch.Tensor]:
    """By the forwards that the package's losses run. `outputs` gets the names of all that the model returns."""

    def forward(features: dict[str, Any]) -> Any:
        with leftovers.to("note"):
            output = model(dict(features))
        outputs.update(output.keys() - features.keys())
        return output

    return list(embed_columns(forward, columns))


class Embedded:
    """Stands in for the model, and answers once for each column as the collator made it.

    Whatever else the loss embeds, with the model or with another encoder, runs `size` rows at a time.
    """

    # The layers' settings as they were at the start, and whether the real model is under way.
    _modes: list[object]
    _is_running: bool

    def __init__(
        self,
        model: nn.Module,
        columns: Sequence[Mapping[str, Any]],
        embeddings: Sequence[torch.Tensor],
        outputs: set[str],
        size: int,
        leftovers: Leftovers,
    ) -> None:
        due = [(column, _versions(column), each) for column, each in zip(columns, embeddings, strict=True)]
        vars(self).update(_layers=list(model.modules()), _due=due, _outputs=set(outputs), _size=size, _is_running=False)
        vars(self).update(_modes=_modes_of(self._layers), _leftovers=leftovers)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)  # MatryoshkaLoss puts its own in between.

    def forward(self, features: dict[str, Any], **options: Any) -> Any:
        if self._modes != _modes_of(self._layers):
            raise NotOnEmbeddings("changes the model's mode")
        for at, (column, versions, embedding) in enumerate(() if options else self._due):
            is_same = all(features.get(name) is field for name, field in column.items())
            if is_same and features.keys() <= column.keys() | self._outputs and _versions(column) == versions:
                del self._due[at]
                return _answer(features, embedding.clone(), self._outputs - column.keys())
        vars(self)["_is_running"] = True
        try:
            return self._in_parts(model := _wrappers(self._layers)[-1], model, features, **options)
        finally:
            vars(self)["_is_running"] = False

    def _in_parts(
        self, encoder: nn.Module, forward: Callable[..., Any], features: dict[str, Any], **options: Any
    ) -> Any:
        """Each part's activations are dropped, and computed again in the backward."""
        stale = self._outputs - {_EMBEDDING}  # For a bag of words, that one is the input.
        parts, outputs = (
            cut(({name: features[name] for name in features if name not in stale},), self._size),
            set[str](),
        )
        if len(parts) == 1 or any("BatchNorm" in type(each).__name__ and each.training for each in encoder.modules()):
            with self._leftovers.to("allow"):
                return forward(features, **options)

        def embedding_of(part: dict[str, Any]) -> Any:
            output = forward(dict(part), **options)
            outputs.update(output.keys() - part.keys())
            return output[_EMBEDDING]

        with self._leftovers.to("note"):
            found = [checkpoint(embedding_of, part, use_reentrant=False) for (part,) in parts]
        self._outputs.update(outputs)
        with self._leftovers.to("allow"):
            return _answer(features, torch.cat(found), outputs)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith(_HARMLESS):
            raise NotOnEmbeddings(f"uses the model's {name}")
        return getattr(_wrappers(self._layers)[-1], name)

    def __getitem__(self, _: object) -> NoReturn:
        raise NotOnEmbeddings("uses the model's layers")

    def __setattr__(self, name: str, value: object) -> None:
        if name != "forward":
            raise NotOnEmbeddings(f"sets the model's {name}")
        vars(self)[name] = value

    @contextlib.contextmanager
    def within(self, losses: Sequence[nn.Module]) -> Iterator[None]:
        """The losses find this wherever they hold the model."""
        wrappers, layers = _wrappers(self._layers), set(self._layers)

        def refuse(module: nn.Module, _: object) -> None:
            if module in layers and not self._is_running:
                raise NotOnEmbeddings(f"runs the model's {type(module).__name__} itself")

        with contextlib.ExitStack() as stack:
            for part in {each for loss in losses for each in loss.modules()} - layers:
                for name in [name for name, child in part._modules.items() if child in wrappers]:
                    vars(part)[name] = self  # It comes before the child of that name.
                    stack.callback(vars(part).pop, name, None)
                if isinstance(part, BaseModel):
                    stack.enter_context(wrap(part, forward=functools.partial(self._in_parts, part)))
                elif _inherits(part, CachedLossMixin, "forward_cached"):
                    stack.enter_context(patch(part, forward_cached=functools.partial(_by_own_backwards, part)))
                elif _inherits(part, CachedGISTEmbedLoss, "forward"):
                    stack.enter_context(patch(part, forward=functools.partial(self._uncached_guided, part)))
            with column_merging_disabled(), register_module_forward_pre_hook(refuse), self._leftovers.to("refuse"):
                yield

    def _uncached_guided(self, loss: Any, columns: Sequence[dict[str, Any]], labels: Any = None) -> torch.Tensor:
        columns, model = list(columns), loss.model
        vars(loss)["model"] = lambda _: {_EMBEDDING: None}  # It runs the model and the guide in one method.
        try:
            guided = [[each[1] for each in loss.embed_minibatch_iter(column, False, False)] for column in columns]
        finally:
            vars(loss)["model"] = model
        return _by_own_backwards(loss, columns, guided)


def _modes_of(layers: list[nn.Module]) -> list[object]:
    """Besides `training`, a rate of dropout or an adapter that is switched off."""
    return [{name: each for name, each in vars(layer).items() if type(each) in (bool, float, str)} for layer in layers]


def _inherits(loss: nn.Module, kind: type, forward: str) -> bool:
    """Whether it embeds as that cached loss does. Any other runs its own second pass, which the step notices."""
    names = forward, "embed_minibatch", "embed_minibatch_iter"
    return all(getattr(getattr(loss, name, None), "__func__", None) is getattr(kind, name) for name in names)


def _by_own_backwards(loss: Any, columns: Sequence[dict[str, Any]], labels: Any = None) -> torch.Tensor:
    """A cached loss keeps its scores in parts, by backwards of its own. The step does the rest of its work."""
    embeddings = [loss.model(column)[_EMBEDDING] for column in columns]
    if not torch.is_grad_enabled():
        return torch.as_tensor(loss.calculate_loss([[each] for each in embeddings], labels))
    leaves = [each.detach().requires_grad_() for each in embeddings]
    value: torch.Tensor = loss.calculate_loss([[leaf] for leaf in leaves], labels, with_backward=True).detach()
    for embedding, leaf in zip(embeddings, leaves, strict=True):
        value = value + ((embedding - embedding.detach()) * leaf.grad).sum()
    return value


def _answer(features: dict[str, Any], embedding: torch.Tensor, outputs: set[str]) -> dict[str, Any]:
    """As the model does, it writes into the dict that it was given."""
    features.update({name: _Withheld(name) for name in outputs}, **{_EMBEDDING: embedding})
    return features


def _wrappers(layers: list[nn.Module]) -> list[nn.Module]:
    """From the outermost to the model itself."""
    return layers[: next(at for at, layer in enumerate(layers) if isinstance(layer, BaseModel)) + 1]


def _versions(column: Mapping[str, Any]) -> list[int]:
    return [field._version for field in column.values() if isinstance(field, torch.Tensor)]
