"""The page on tenants, with django-tenants on PostgreSQL and a real worker."""

import os
import subprocess
import sys

import pytest

from tests.support.databases import PostgreSQL
from tests.support.manual import samples
from tests.support.reaper import spawn
from tests.support.servers import ROOT, Redis

pytestmark = [pytest.mark.server, pytest.mark.slow]

SETTINGS = """
SHARED_APPS = ["django_tenants", "customers"]
TENANT_APPS = ["django.contrib.contenttypes"]
INSTALLED_APPS = SHARED_APPS + TENANT_APPS
TENANT_MODEL, TENANT_DOMAIN_MODEL = "customers.Customer", "customers.Domain"
DATABASE_ROUTERS = ["django_tenants.routers.TenantSyncRouter"]
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
DATABASES = {{"default": {{
    "ENGINE": "django_tenants.postgresql_backend", "NAME": "dlock", "USER": "dlock",
    "PASSWORD": {database.secret!r}, "HOST": "127.0.0.1", "PORT": {database.port},
}}}}
CELERY_BROKER_URL = CELERY_RESULT_BACKEND = {redis.url!r}
"""
MODELS = """
from django_tenants.models import DomainMixin, TenantMixin
class Customer(TenantMixin):
    auto_create_schema = False
class Domain(DomainMixin):
    pass
"""
MORE_TASKS = """
@app.task(base=SingletonTask, dedupe_on_send=True)
def report_once(month):
    return report(month)
"""
SCENARIO = """
import django
django.setup()
from customers.models import Customer
from django.db import connection, transaction
from django_tenants.utils import schema_context
from celery_dlock import Lock, SingletonTask, current_lease
from shop import app, charge, crm, report, report_once, tenant
from tests.support.waiting import until

with connection.schema_editor() as editor:
    editor.create_model(Customer)
for name, amount in ("a", 1), ("b", 2):
    Customer.objects.create(schema_name=name)
    connection.cursor().execute(
        f"CREATE SCHEMA {name}; CREATE TABLE {name}.sales AS SELECT 7 AS month, {amount} AS amount"
    )

def as_tenant(name, call, *args):
    with schema_context(name):
        return call(*args)

for task in report, report_once:
    with transaction.atomic():  # Both bodies wait for their tables, and hold their keys meanwhile.
        connection.cursor().execute("LOCK a.sales, b.sales")
        results = [as_tenant(name, task.delay, 7) for name in "aba"]
        until(lambda: all(as_tenant(name, task.holders, 7) for name in "ab"))
        assert not task.holders(7)
    assert [result.get(60) for result in results] == [1, 2, 1]
assert results[0].id == results[2].id

with Lock(*as_tenant("a", report.keys_for, 7)):
    assert as_tenant("b", report, 7) == as_tenant("b", report.apply, [7]).get() == 2

with Lock("a:account:7"):
    waiting = as_tenant("a", charge.delay, 7)
    as_tenant("b", charge.delay, 7).get(60)
    until(lambda: waiting.state == "RETRY")
waiting.get(60)

crm.conf.update(broker_url="memory://", result_backend="cache+memory://")
@crm.task(base=SingletonTask, dedupe_on_send=True, shared=False)
def sync():
    return current_lease().key
seen = []
for name in "aba":
    tenant.set(name)
    seen.append((sync(), sync.delay().id))
assert seen[0] == seen[2] and not {*seen[0]} & {*seen[1]}, seen
"""


def test_each_tenant_gets_its_own_result(tmp_path):
    (tmp_path / "customers").mkdir()
    (tmp_path / "customers/models.py").write_text(MODELS)
    page = samples("docs/how-to/serve-several-tenants.md", "python")
    (tmp_path / "shop.py").write_text("\n".join([*page, MORE_TASKS]))
    environment = {"DJANGO_SETTINGS_MODULE": "settings", "PYTHONPATH": f"{tmp_path}:{ROOT}"}
    where = {"cwd": tmp_path, "env": os.environ | environment}
    command = [sys.executable, "-m", "celery", "-A", "shop:app", "worker", "--without-mingle"]
    with PostgreSQL() as database, Redis() as redis:
        (tmp_path / "settings.py").write_text(SETTINGS.format(database=database, redis=redis))
        with spawn([*command, "-c", "3"], **where) as worker:
            try:
                done = subprocess.run(
                    [sys.executable, "-c", SCENARIO], **where, capture_output=True, text=True
                )
            finally:
                worker.terminate()
    assert done.returncode == 0, done.stderr
