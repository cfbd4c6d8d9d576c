"""Shows a URL in a message without its password."""

import re
from urllib.parse import unquote

from celery_dlock.errors import ConfigurationError

_SCHEME = re.compile(r"([a-z][a-z0-9+.-]*)://", re.IGNORECASE)
_SECRET = re.compile(r"://[^:@/]*:([^@]+)@|(?:password|token)=([^&;]+)")


def scheme_of(url: str) -> str:
    match = _SCHEME.match(url)
    return match[1].lower() if match else ""


def redact(url: str) -> str:
    """The scheme, and what lies between the credentials and the query."""
    credentials, _, place = url.partition("://")[2].rpartition("@")
    if "?" in credentials:  # The "?" or the "@" may be part of a password.
        place = "..."
    return f"{scheme_of(url)}://{place.partition('?')[0]}"


def scrub(text: str, url: str) -> str:
    """The text, with the URL's passwords and tokens masked."""
    for match in _SECRET.finditer(url):
        secret = match[1] or match[2]
        text = text.replace(secret, "***").replace(unquote(secret), "***")
    return text


def malformed(url: str, fault: str, example: str) -> ConfigurationError:
    """The error for a bad URL. It shows only the scheme, since any other part may be a password."""
    return ConfigurationError(
        f"the {scheme_of(url)}:// backend URL is malformed: {fault}. Write it as {example}, "
        "with special characters in the password percent-encoded"
    )
