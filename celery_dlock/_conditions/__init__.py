"""One module for each thing, besides its keys, that a call can depend on."""

from celery_dlock._conditions.base import Condition
from celery_dlock._conditions.dedupe import Dedupe

CONDITIONS: tuple[type[Condition], ...] = (Dedupe,)
