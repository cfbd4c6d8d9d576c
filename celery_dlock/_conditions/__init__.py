"""One module for each thing, besides its keys, that a call can depend on."""

from celery_dlock._conditions.base import Condition
from celery_dlock._conditions.cancel import Cancel
from celery_dlock._conditions.dedupe import Dedupe
from celery_dlock._conditions.join import Join
from celery_dlock._conditions.latest import Latest
from celery_dlock._conditions.order import Order
from celery_dlock._conditions.remember import Remember
from celery_dlock._conditions.retrying import Retrying
from celery_dlock._conditions.stop import StopOnLoss

CONDITIONS: tuple[type[Condition], ...] = (
    Dedupe,
    Order,
    Retrying,
    Latest,
    Remember,
    Cancel,
    Join,
    StopOnLoss,
)
