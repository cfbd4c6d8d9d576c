"""celery-singleton's settings."""

from typing import Any

from celery_dlock.compat._stores import class_at
from celery_dlock.compat.celery_singleton.backends._choice import class_in, url_in
from celery_dlock.compat.celery_singleton.util import DEFAULT_PREFIX


class Config:
    """An app's ``singleton_*`` settings, with their defaults."""

    def __init__(self, app: Any) -> None:
        self.app = app

    @property
    def key_prefix(self) -> str:
        return str(self._get("key_prefix") or DEFAULT_PREFIX)

    @property
    def backend_class(self) -> Any:
        return class_in(self.app.conf)

    @property
    def backend_kwargs(self) -> dict[str, Any]:
        return self._get("backend_kwargs") or {}

    @property
    def backend_url(self) -> str | None:
        return url_in(self.app.conf)

    @property
    def json_encoder_class(self) -> Any:
        return class_at("singleton_json_encoder_class", self._get("json_encoder_class"))

    @property
    def raise_on_duplicate(self) -> Any:
        return self._get("raise_on_duplicate")

    @property
    def lock_expiry(self) -> Any:
        return self._get("lock_expiry")

    def _get(self, name: str) -> Any:
        return self.app.conf.get(f"singleton_{name}")
