"""Explains redis-py's errors.

They are told apart by their text. An error inside a script has no class of its own, and the
classes of the others vary with the version of redis-py.
"""

import re

import redis

#: What a call to a server raises.
FAILURES = (redis.RedisError, OSError)

_ONE_SLOT = (
    "as under Azure's Enterprise policy, use redis:// or rediss:// and put the prefix in braces: "
    "dlock_prefix = BRACED"
)
_REMEDIES = (
    (
        "CROSSSLOT|CrossSlot|hash to the same slot",
        "If this server is part of a cluster, set dlock_backend_url to redis+cluster://host:port. "
        f"If it has shards but no cluster commands, {_ONE_SLOT}",
    ),
    (
        "MOVED|MovedError|in cluster mode",
        "This server is part of a cluster. Set dlock_backend_url to redis+cluster://host:port",
    ),
    (
        "may not run INFO",
        "It needs a node's uptime, to leave out a node that has just restarted. Allow this user "
        "+info. If every node has appendfsync always, set the option quarantine to 0 instead",
    ),
    ("cluster support disabled", "This server is not part of a cluster. Use redis://"),
    (
        "unknown command .(?i:cluster)|command is not allowed",
        f"If this server has shards but no cluster commands, {_ONE_SLOT}",
    ),
    ("unknown command .EVAL", "Scripts are needed. If this server is a Sentinel, use sentinel://"),
    (
        "permissions to access|can't access",
        "Set dlock_prefix to a prefix that this user may use. Celery's global_keyprefix is not "
        "added to one that you set, so with 'myapp:' there, set dlock_prefix = 'myapp:dlock'",
    ),
    (
        "permissions to run|can't run this command",
        "Allow this user the commands under 'Permissions' in celery-dlock's page on Redis",
    ),
    ("CERTIFICATE_VERIFY_FAILED", "Give the option ssl_ca_certs, or ssl_cert_reqs"),
)


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def with_remedy(error: Exception, prefix: str) -> str:
    """Describe the error. If it comes from a mistake in the setup, also say what to change."""
    text = describe(error)
    remedy = next((remedy for pattern, remedy in _REMEDIES if re.search(pattern, text)), None)
    if remedy is None:
        return text
    return f"{text.rstrip('.')}. {remedy.replace('BRACED', repr('{' + prefix + '}'))}"


def why_unreadable(error: Exception) -> str | None:
    """The reason, if the error is about the data under one key."""
    if found := re.search(r"UNREADABLE\((.*?)\)", str(error)):
        return found[1]
    return "it has the wrong Redis type" if "WRONGTYPE" in str(error) else None
