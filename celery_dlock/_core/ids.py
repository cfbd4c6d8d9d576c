"""Names that are unique, or that every process derives in the same way."""

import hashlib
import os


def token() -> str:
    return os.urandom(12).hex()


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:24]
