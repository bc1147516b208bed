"""What ties the ranks' files to one run, and the key without which a row's checksum says nothing of the row."""

from __future__ import annotations

import hashlib
import secrets

import torch.distributed as dist


def new_secret() -> str:
    return secrets.token_hex(16)


def shared_secret(rank: int) -> str | None:
    """One for each recording, the same on all ranks and machines. None without a process group. No rank waits."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    store = dist.distributed_c10d._get_default_store()
    number = store.add(f"truestep/recordings/{rank}", 1)
    return bytes(store.compare_set(f"truestep/recording {number}", "", new_secret())).decode()


def keyed(key: str, value: object) -> int:
    """In 48 bits, which any reader of JSON keeps whole."""
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=6, key=key.encode()).digest(), "big")
