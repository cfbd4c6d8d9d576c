"""celery-singleton's task class."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from kombu.utils.uuid import uuid

from celery_dlock._celery.app import runtime_of
from celery_dlock._celery.calls.common import execution_of
from celery_dlock._celery.config.options import Attributes
from celery_dlock._conditions import reservation
from celery_dlock._core.options import UNSET
from celery_dlock._holder import Holder
from celery_dlock._keys.maker import Args, Kwargs
from celery_dlock.backends import Name
from celery_dlock.compat._base import (
    Foreign,
    ForeignLocking,
    Unsent,
    for_lease,
    read_expiry,
    their_holder,
)
from celery_dlock.compat._canvas import Refusal, end_unsent, must_be_sent
from celery_dlock.compat._send_lock import RECEIPT, is_abandoned, lease_key_in, name_of, receipt_of
from celery_dlock.compat._singleton import DuplicateTaskError
from celery_dlock.compat._stores import release_all
from celery_dlock.compat.celery_singleton import util
from celery_dlock.compat.celery_singleton.backends._choice import find_store, get_backend
from celery_dlock.compat.celery_singleton.config import Config


def clear_locks(app: Any) -> None:
    """Forget the queued calls of every `Singleton`. A running task keeps its lease."""
    config = Config(app)
    store = runtime_of(app).store([find_store]).backend
    release_all(store, config.key_prefix, reservation.FACET, RECEIPT)
    get_backend(config).clear(config.key_prefix)


def _overrides(task: Any, name: str) -> bool:
    return inspect.getattr_static(task, name) is not inspect.getattr_static(Singleton, name)


class _Locking(ForeignLocking):
    finder = staticmethod(find_store)
    task: "Singleton"

    @staticmethod
    def translate(task: Any) -> Attributes:
        read_expiry(f"task {task.name}: lock_expiry", task.lock_expiry)
        unique_on = None if task.unique_on == "" else task.unique_on
        return {"unique_on": unique_on, "raise_on_duplicate": UNSET, "lock_expiry": UNSET}

    def their_key(self, task_name: str, args: Args, kwargs: Kwargs) -> str:
        config, names = self.task.singleton_config, self.task.unique_on
        if names not in (None, ""):
            bound = inspect.signature(self.task.run).bind(*args, **kwargs)
            bound.apply_defaults()
            given = {**kwargs, **bound.arguments}
            args, kwargs = [], {x: given[x] for x in ([names] if isinstance(names, str) else names)}
        return util.generate_lock(
            task_name,
            args or [],
            kwargs,
            key_prefix=config.key_prefix,
            json_encoder_class=config.json_encoder_class,
        )

    def setting(self, name: str) -> Any:
        own = getattr(self.task, name)
        return getattr(self.task.singleton_config, name) if own is None else own

    def key(self, args: Args, kwargs: Kwargs) -> str:
        return self.task.generate_lock(self.task.name, args, kwargs)

    def expiry(self, options: Mapping[str, object]) -> float | None:
        return read_expiry(f"task {self.task.name}: lock_expiry", self.setting("lock_expiry"))

    def acquire(self, key: str, task_id: str, expiry: float | None) -> Holder | None:
        for _ in range(3):  # The lock may come free between the two requests.
            if self.task.aquire_lock(key, task_id):
                break
            overridden = _overrides(self.task, "get_existing_task_id")
            read = self.task.get_existing_task_id if overridden else self.task.singleton_backend.get
            if existing := read(key):
                return their_holder(existing.decode() if isinstance(existing, bytes) else existing)
        return None

    def clear(self, key: str) -> None:
        self.task.singleton_backend.unlock(key)

    def clear_after_run(self, key: str, args: Args, kwargs: Kwargs) -> None:
        if _overrides(self.task, "release_lock"):
            self.task.release_lock(task_args=args, task_kwargs=kwargs)
        elif _overrides(self.task, "unlock"):
            self.task.unlock(key)
        else:
            self.clear(key)

    def free(self, key: str) -> None:
        """End the key's reservation and its lease, whose holder learns that it has lost."""
        for name in (Name(key, reservation.FACET), Name(key)):
            for tenure in self.store.backend.inspect(name):
                self.store.locker.drop(name, tenure.owner)

    def refusal(self, options: Mapping[str, object]) -> Refusal:
        return "raises" if self.setting("raise_on_duplicate") else "shares"


class Singleton(Foreign):
    """A task of which `delay` gives the queued or running call, if there is an equal one."""

    raise_on_duplicate: bool | None = None
    lock_expiry: Any = None
    _dlock_class = _Locking
    _dlock: _Locking

    @cached_property
    def singleton_config(self) -> Config:
        return Config(self.app)

    @property
    def singleton_backend(self) -> Any:
        return get_backend(self.singleton_config)

    def generate_lock(self, task_name: str, task_args: Any = None, task_kwargs: Any = None) -> str:
        """The key of the call's lock in `singleton_backend`."""
        args, kwargs = task_args or (), task_kwargs or {}
        if self.singleton_config.json_encoder_class:  # It says which arguments are equal.
            return self._dlock.their_key(task_name, args, kwargs)
        if not for_lease.get():
            with suppress(TypeError, KeyError):  # celery-singleton has no key for this call.
                return self._dlock.their_key(task_name, args, kwargs)
        (key,) = self._dlock.own_options.keys(args, kwargs)
        return f"{self.singleton_config.key_prefix}{task_name}{key.removeprefix(self.name)}"

    def aquire_lock(self, lock: str, task_id: str) -> bool:
        return bool(self.singleton_backend.lock(lock, task_id, expiry=self._dlock.expiry({})))

    def get_existing_task_id(self, lock: str) -> str | None:
        task_id: str | None = self.singleton_backend.get(lock)
        if task_id and is_abandoned(self._dlock.store.backend, lock, task_id):
            return None
        return task_id

    def apply_async(
        self,
        args: Any = None,
        kwargs: Any = None,
        task_id: str | None = None,
        producer: Any = None,
        link: Any = None,
        link_error: Any = None,
        shadow: str | None = None,
        **options: Any,
    ) -> Any:
        """As Celery's. For a duplicate it gives what `on_duplicate` does."""
        options.update(args=args or [], kwargs=kwargs or {}, task_id=task_id, producer=producer)
        options.update(link=link, link_error=link_error, shadow=shadow)
        sent = self._dlock_send_by_override(options) or self._dlock_send(**options)
        if not isinstance(sent, Unsent):
            return sent
        result = self.on_duplicate(str(sent.pending.task_id))
        end_unsent(self, options, *sent)
        return result

    def lock_and_run(self, lock: str, args: Any = None, kwargs: Any = None, **options: Any) -> Any:
        """Send the call if it can acquire the lock. Returns ``None`` if it can't."""
        if lock == self.generate_lock(self.name, args, kwargs):
            sent = self._dlock_send(args, kwargs, **options)
            return None if isinstance(sent, Unsent) else sent
        options["task_id"] = options.get("task_id") or uuid()
        if not self.aquire_lock(lock, options["task_id"]):
            return None
        try:
            return super().apply_async(args, kwargs, **options)
        except BaseException:
            self._dlock.clear(lock)
            raise

    def _dlock_send_by_override(self, options: dict[str, Any]) -> Any:
        """``None`` unless a subclass's ``lock_and_run`` sends the call or meets a duplicate."""
        refusal = self._dlock.refusal(options)
        if not _overrides(self, "lock_and_run") or must_be_sent(options, refusal):
            return None
        lock = self.generate_lock(self.name, options["args"], options["kwargs"])
        for _ in range(3):  # The lock may come free between the two requests.
            if sent := self.lock_and_run(
                lock=lock, **options | {"task_id": options["task_id"] or uuid()}
            ):
                return sent
            if existing := self.get_existing_task_id(lock):
                return Unsent(lock, their_holder(existing))
        return None

    def release_lock(self, task_args: Any = None, task_kwargs: Any = None) -> None:
        self.unlock(self.generate_lock(self.name, task_args, task_kwargs))
        if not execution_of(self.request):  # The call may have no receipt.
            self._dlock.free(self._dlock.options.keys(task_args or (), task_kwargs or {})[0])

    def unlock(self, lock: str) -> None:
        store, running = self._dlock.store.backend, execution_of(self.request)
        receipt = receipt_of(store, lock)
        key = lease_key_in(receipt) if receipt else lock
        if running is None or key not in running.call.keys:
            self._dlock.clear(lock)
            self._dlock.free(key)
            if receipt:
                store.release(name_of(lock, RECEIPT), receipt.owner)
        # A hook that frees its own key runs after we have, when the next call may hold it.
        elif receipt is None or receipt.owner == self.request.id:
            self._dlock.clear(lock)

    def on_duplicate(self, existing_task_id: str) -> Any:
        """What `delay` gives for a call that it did not send."""
        if self._raise_on_duplicate:
            message = f"Not sent: task {existing_task_id} is queued or running for the same call"
            raise DuplicateTaskError(message, existing_task_id)
        return self.AsyncResult(existing_task_id)

    def on_success(self, *args: Any, **kwargs: Any) -> None:
        """Celery calls a hook that is set on a task only if its class has one, as theirs does."""
        super().on_success(*args, **kwargs)

    @property
    def _raise_on_duplicate(self) -> bool:
        return bool(self._dlock.setting("raise_on_duplicate"))
