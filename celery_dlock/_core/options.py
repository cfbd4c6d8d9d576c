"""A task's options, once they have been read and checked."""

import math
from dataclasses import dataclass, replace
from typing import Protocol

from celery_dlock._base.values import wrong
from celery_dlock._core.collected import Collected
from celery_dlock._core.declared import DeclaredNeeds, FairBy
from celery_dlock._core.ids import digest
from celery_dlock._core.policies import Policy, policy_named
from celery_dlock._keys.maker import Args, Headers, Inputs, Kwargs

DEFAULT_TTL = 30.0


class _Unset:
    def __repr__(self) -> str:
        return "<unset>"


UNSET = _Unset()


class Keys(Protocol):
    #: Whether each call is known to have more than one key.
    several: bool

    def __call__(self, args: Args, kwargs: Kwargs, headers: Headers = ...) -> list[str]:
        """The keys of one call, sorted."""


@dataclass(frozen=True)
class Options:
    keys: Keys
    policy: Policy
    skip_result: object = UNSET
    ttl: float = DEFAULT_TTL
    limit: int = 1
    min_hold: float = 0.0
    max_hold: float = math.inf
    max_wait: float = math.inf
    dedupe: bool = False
    reservation_ttl: float = 3600.0
    ordered: bool = False
    stop_on_loss: bool = False
    needs: DeclaredNeeds | None = None
    fair_by: FairBy | None = None
    remember: float = 0.0
    #: With it, the calls are ``ordered`` too.
    collect: Collected | None = None
    debounce: float = 0.0
    debounce_max: float = math.inf
    inputs: Inputs = Inputs()  # noqa: RUF009 (it is immutable)

    @property
    def needs_a_line(self) -> str:
        """The option that can't work without a waitlist, if there is one."""
        return "lock_needs" if self.needs else "on_conflict" if self.policy.parks else ""

    @property
    def skips(self) -> bool:
        """Whether a call can end as skipped, so that ``skip_result`` has a meaning."""
        return self.policy.skips or bool(self.remember and self.policy.waits)

    def peers(self, task_name: str, headers: Headers) -> str:
        """Tenants may share a key, but no call of one stands in for a call of another."""
        return digest(" ".join([task_name, *self.inputs.spell(headers)]))

    def under(self, policy: object) -> "Options":
        """The options of one call that overrides the policy."""
        options = replace(self, policy=policy_named(policy))
        if self.collect:
            options.check_policy(self.keys.several)
            return self
        if options.policy.joins and not self.policy.joins:
            remedy = "give it to the task, not to one call: other calls share no result"
            raise wrong("on_conflict", options.policy.name, remedy)
        if options.policy.coalesces and options.policy.cancels != self.policy.cancels:
            remedy = 'a task has "cancel" for all of its calls that replace each other, or for none'
            raise wrong("on_conflict", options.policy.name, remedy)
        options.check_policy(self.keys.several)
        return options

    def check_policy(self, several_keys: bool) -> None:
        if self.collect and self.policy.name != "coalesce":
            raise wrong("on_conflict", self.policy.name, 'lock_collect needs "coalesce"')
        if self.ordered and not self.collect and self.policy.name != "queue":
            raise wrong("on_conflict", self.policy.name, 'lock_ordered needs "queue"')
        if self.debounce and self.policy.name != "coalesce":
            raise wrong("on_conflict", self.policy.name, 'lock_debounce needs "coalesce"')
        if objection := self.policy.objection(limit=self.limit, several_keys=several_keys):
            raise wrong("on_conflict", self.policy.name, objection)
