"""By page of the manual: what its samples take as given, and tests that call what they define."""

GIVEN = {
    "lock-a-workflow": """
@app.task
def extract(customer):
    return [1, 2, 3]
@app.task
def load(rows, part):
    return sum(rows) * part
@app.task
def publish(totals):
    return sum(totals)
""",
    "options": """
@app.task(name="vendor.sync")
def sync(shop_id): ...
""",
    "protect-a-write": """
import sqlite3
db = sqlite3.connect(":memory:", isolation_level=None)
db.execute("CREATE TABLE accounts (id INTEGER, balance INTEGER, fence BIGINT)")
db.execute("INSERT INTO accounts VALUES (7, 100, 0)")
""",
}

CALLERS = {
    "cancel-a-stale-run": """
def test_a_push_cancels_the_build():
    global compile_and_test, clean_up
    log = []
    def compile_and_test(commit):
        log.append(f"start {commit}")
        time.sleep(60 if commit == "a1" else 0)
    def clean_up(commit):
        log.append(f"clean up {commit}")
    def push():
        until(lambda: log)
        return build.apply(("main", "b2"))
    new = ThreadPoolExecutor().submit(push)
    old = build.apply(("main", "a1"))
    assert (old.state, old.result.holder.task_id) == ("REVOKED", new.result().id)
    assert log == ["start a1", "clean up a1", "start b2", "clean up b2"]
""",
    "django-and-flask": """
def test_a_product_is_indexed_after_the_commit():
    from celery.signals import task_success
    from django.conf import settings
    settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "d"}})
    ran = []
    task_success.connect(lambda sender, **_: ran.append(sender.name), weak=False)
    with transaction.atomic():
        add_product(Mock(id=7), "tea")
        assert not ran
    assert ran == [reindex_shop.name]
""",
    "handle-an-event-once": """
def test_only_a_success_is_remembered(dlock):
    assert handle.delay("e1", {}).state == "FAILURE"
    handled = handle.delay("e1", {"amount": 5})
    again = handle.delay("e1", {"amount": 5})
    assert (again.state, again.result.holder.task_id) == ("REVOKED", handled.id)
    dlock.advance(25 * 3600)
    assert handle.delay("e1", {"amount": 5}).get() == 5
""",
    "limit-work": """
from celery_dlock import Lock, LockTimeout

def test_the_starts_are_spaced():
    began = time.monotonic()
    for contact in range(3):
        push_contact("beta", contact)
    assert time.monotonic() - began > 0.3

def test_the_retry_waits_for_the_pause():
    global fetch
    fetch = Mock(side_effect=[Mock(status_code=429, headers={"Retry-After": "1"}), Mock()])
    began = time.monotonic()
    pull_contacts.delay("zeta").get()
    assert fetch.call_count == 2
    assert time.monotonic() - began >= 1

def test_a_second_long_prompt_waits_for_a_minute(dlock):
    complete("acme", "x" * 200_000)
    with Lock("for a minute", max_hold=59) as lease:
        complete("acme", "short")
        assert not lease.lost
        complete("acme", "x" * 200_000)
        assert lease.lost

def test_a_reader_keeps_out_only_the_writer(dlock):
    with dlock.hold(report, "acme"):
        report("acme")
        with pytest.raises(LockTimeout):
            migrate("acme")

@pytest.mark.parametrize(
    ("task", "rest", "slots"), [(export, (), 3), (render_page, (1,), 10)], ids=["export", "render"]
)
def test_the_slots_fill_up(dlock, task, rest, slots):
    for tenant in range(slots):
        task("newcomer", *rest)
        dlock.hold(task, tenant, *rest)
    with pytest.raises(LockTimeout):
        task("newcomer", *rest)
""",
    "lock-a-workflow": """
from celery_dlock import TaskSkipped

def test_the_result_is_the_pipelines():
    assert pipeline(7).delay().get() == 36

def test_it_enters_its_own_key_and_no_other_run_does(dlock):
    locked = exclusive(commit.si(7), "etl:7")
    locked.delay().get()
    with dlock.hold("etl:7"), pytest.raises(TaskSkipped):
        locked.delay().get()
""",
    "options": """
def test_the_other_packages_task_is_locked():
    assert isinstance(app.tasks["vendor.sync"], SingletonTask)
""",
    "protect-a-write": """
def test_a_later_holders_fence_refuses_the_write():
    assert charge.delay(7, 30).state == "SUCCESS"
    db.execute("UPDATE accounts SET fence = ?", [2**62])
    assert isinstance(charge.delay(7, 30).result, LockLost)
    assert db.execute("SELECT balance FROM accounts").fetchall() == [(70,)]

def test_the_export_stops_once_its_lease_is_lost(dlock, capsys):
    global batches_of
    def batches_of(shop_id):
        yield "first"
        dlock.lose()
        yield "second"
    with pytest.raises(LockLost):
        export(7)
    assert capsys.readouterr().out == "first\\n"
""",
    "rebuild-after-changes": """
def test_a_pages_revisions_and_a_shops_edits_share_a_key():
    assert render.keys_for(7, 1) == render.keys_for(7, 2)
    assert reindex.keys_for(7, "a") == reindex.keys_for(7, "b")
    assert render.delay(7, 1).state == reindex.delay(7, "a").state == "SUCCESS"
""",
    "run-several-beats": """
def test_the_second_message_is_skipped():
    assert [poll_bank.delay().state for host in "ab"] == ["SUCCESS", "REVOKED"]
""",
    "serialize-by-account": """
def test_the_tasks_share_their_keys():
    assert charge.keys_for(7, 100) == refund.keys_for(7, 30) == ["account:7"]
    assert transfer.keys_for(8, 7, 1) == ["account:7", "account:8"]
""",
    "signals": """
def test_the_receiver_hears_of_a_loss(dlock, capsys):
    from celery_dlock import Lock
    with Lock("account:7"):
        dlock.lose()
    assert "is running without account:7" in capsys.readouterr().out
""",
    "use-asyncio": """
import asyncio
balances = {7: 100}
async def load_balance(id):
    return balances[id]
async def save_balance(id, balance):
    await asyncio.sleep(0.01)
    balances[id] = balance

def test_no_deposit_is_lost():
    async def both():
        await asyncio.gather(deposit(7, 10), deposit(7, 20))
    asyncio.run(both())
    assert balances[7] == 130

def test_a_busy_account(dlock):
    dlock.hold("account:7")
    assert asyncio.run(deposit(7, 10)) == "The account is busy. Try again."
""",
    "watch-the-locks": """
def test_the_page_needs_a_login():
    get = site.test_client().get
    assert get("/ops/locks/").status_code == 403
    assert get("/ops/locks/", environ_base={"REMOTE_USER": "ada"}).status_code == 200
""",
}
