"""One module for each thing, besides its keys, that a call can depend on."""

from celery_dlock._conditions.base import Condition
from celery_dlock._conditions.debounce import Debounce
from celery_dlock._conditions.dedupe import Dedupe
from celery_dlock._conditions.join import Join
from celery_dlock._conditions.order import Order
from celery_dlock._conditions.rate import Rates
from celery_dlock._conditions.retrying import Retrying
from celery_dlock._conditions.stop import StopOnLoss

#: `Rates` is last, so that a start is counted only when nothing else is in its way.
CONDITIONS: tuple[type[Condition], ...] = (
    Dedupe,
    Order,
    Retrying,
    Debounce,
    Join,
    StopOnLoss,
    Rates,
)
