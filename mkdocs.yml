site_name: celery-dlock
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Start: index.md
  - tutorial.md
  - How to:
      - how-to/choose-a-policy.md
      - how-to/run-several-beats.md
      - how-to/serialize-by-account.md
      - how-to/limit-work.md
      - how-to/rebuild-after-changes.md
      - how-to/cancel-a-stale-run.md
      - how-to/handle-an-event-once.md
      - how-to/share-a-result.md
      - how-to/lock-a-workflow.md
      - how-to/protect-a-write.md
      - how-to/django-and-flask.md
      - how-to/serve-several-tenants.md
      - how-to/use-asyncio.md
      - how-to/test-your-tasks.md
      - how-to/monitor.md
      - how-to/deploy-and-scale.md
      - how-to/watch-the-locks.md
      - troubleshooting.md
      - how-to/migrate.md
      - upgrade.md
  - Stores:
      - stores/index.md
      - stores/redis.md
      - stores/sql.md
      - stores/zookeeper-consul.md
      - stores/add-a-store.md
  - Reference:
      - reference/options.md
      - reference/settings.md
      - reference/api.md
      - reference/cli.md
      - reference/signals.md
      - reference/brokers.md
      - reference/formats.md
  - Background:
      - the-line.md
      - guarantees.md
      - simulation.md
      - fault-run.md
      - speed.md
      - comparison.md
  - Changing the code:
      - architecture.md
      - contributing.md
