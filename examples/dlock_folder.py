"""A store that keeps each name in a file. It syncs nothing to disk, so it is only an example."""

import fcntl
import hashlib
import json
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

from celery_dlock.backends import Cell, Name, SwapBackend


class FolderBackend(SwapBackend):
    def __init__(self, url, prefix, **options):
        super().__init__(url, prefix, **options)
        self._folder = Path(url.removeprefix("folder://"), prefix.encode().hex())

    def _read(self, name):
        with self._locked(name) as file:
            return _load(file)[1] if file.exists() else None

    def _create(self, name):
        with self._locked(name) as file:
            if not file.exists():
                _store(file, name, "")

    def _swap(self, name, cell, text, expires):
        with self._locked(name) as file:
            if unchanged := _is_still(file, cell):
                _store(file, name, text)
            return unchanged

    def _delete(self, name, cell):
        with self._locked(name) as file:
            if unchanged := _is_still(file, cell):
                file.unlink()
            return unchanged

    def _cells(self):
        with self._locked(Name("")):
            return iter([_load(file) for file in self._folder.glob("*.json")])

    @contextmanager
    def _locked(self, name):
        self._folder.mkdir(parents=True, exist_ok=True)
        with (self._folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield self._folder / f"{hashlib.sha256(json.dumps(name).encode()).hexdigest()}.json"


def _store(file, name, text):
    file.write_text(json.dumps([name, text, uuid.uuid4().hex]))


def _load(file):
    name, text, version = json.loads(file.read_text())
    now = time.time_ns()
    return Name(*name), Cell(text, version, now=now // 10**6, floor=now // 10**3)


def _is_still(file, cell):
    return file.exists() and _load(file)[1].version == cell.version
