"""What `SentenceTransformerTrainer` adds to the mixin."""
