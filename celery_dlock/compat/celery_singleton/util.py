"""celery-singleton's keys. Old senders and workers spell the same."""

import hashlib
import json
from typing import Any

DEFAULT_PREFIX = "SINGLETONLOCK_"


def generate_lock(
    task_name: str,
    task_args: Any = None,
    task_kwargs: Any = None,
    key_prefix: str = DEFAULT_PREFIX,
    json_encoder_class: type[json.JSONEncoder] | None = None,
) -> str:
    """The prefix, and a digest of the task's name and of its arguments as JSON."""
    digest = hashlib.md5(task_name.encode(), usedforsecurity=False)
    for arguments in (task_args or [], task_kwargs or {}):
        digest.update(json.dumps(arguments, cls=json_encoder_class, sort_keys=True).encode())
    return key_prefix + digest.hexdigest()
