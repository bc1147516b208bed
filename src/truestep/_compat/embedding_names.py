"""The private names of sentence-transformers."""

from truestep._compat.names import Library, Owner, names

SENTENCE_TRANSFORMERS = Library("sentence_transformers", "6.3")

TRAINER = Owner(
    SENTENCE_TRANSFORMERS, "sentence_transformers.base.trainer:BaseTrainer", names("patch", "track_loss_components")
)
CACHED_LOSS = Owner(
    SENTENCE_TRANSFORMERS,
    "sentence_transformers.base.losses.gradcache:CachedLossMixin",
    names("patch", "forward_cached"),
    names("read", "mini_batch_size mini_batch_num_tokens", "sometimes"),
)
GATHERING_LOSS = Owner(
    SENTENCE_TRANSFORMERS,
    "sentence_transformers.sentence_transformer.losses.multiple_negatives_ranking:MultipleNegativesRankingLoss",
    names("read", "gather_across_devices", "sometimes"),
)
