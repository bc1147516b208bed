"""sentence-transformers: a trainer that takes any loss on embeddings exactly, in whatever memory there is."""

# ruff: noqa: E402 (the check for the framework comes before its import)

from __future__ import annotations

from truestep._optimizers.frameworks import require_installed

require_installed("sentence_transformers", "accelerate", "datasets")

from collections.abc import Mapping
from typing import Any

import sentence_transformers
from sentence_transformers.base.losses.gradcache import CachedLossMixin

from truestep._compat import embedding_names
from truestep.integrations._embeddings.evaluation import EmbeddingEvaluation
from truestep.integrations._embeddings.objectives import Embeddings
from truestep.integrations.transformers import TrainerMixin

__all__ = ["SentenceTransformerTrainer"]


class SentenceTransformerTrainer(TrainerMixin, sentence_transformers.SentenceTransformerTrainer):  # type: ignore[misc]
    """`sentence_transformers.SentenceTransformerTrainer`, with its arguments and `step_options`.

    A batch that does not fit in memory is embedded in parts, and its loss still sees all of its rows.
    """

    _truestep_evaluates = EmbeddingEvaluation

    def __init__(self, *args: Any, step_options: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        embedding_names.SENTENCE_TRANSFORMERS.check_version()
        embedding_names.TRAINER.require(type(self))
        embedding_names.CACHED_LOSS.require(CachedLossMixin)
        embedding_names.GATHERING_LOSS.require()
        if (step_options or {}).get("split") is not None:
            raise ValueError(
                f"{type(self).__name__} cuts and trims its batches itself. Remove split from step_options."
            )
        super().__init__(*args, step_options={**(step_options or {}), "split": None}, **kwargs)

    def _truestep_find_objectives(self) -> Embeddings:
        objectives = Embeddings(self)
        objectives.share_own_parameters()
        return objectives
