"""Runs the project in django_shop/: many commits give one task, and a rollback none.

It needs Django.
"""

import os

import django
import stage
from django.core.management import call_command
from django.test import Client


def messages() -> int:
    return len(list((stage.folder() / "queue").iterdir()))


def main() -> None:
    with stage.Stage("django_shop") as cluster:
        os.environ["DJANGO_SETTINGS_MODULE"] = "django_shop.settings"
        django.setup()
        call_command("migrate", run_syncdb=True, verbosity=0)
        browser = Client()

        def add(*names: str) -> int:
            return int(browser.post("/shops/7/products", {"name": names}).status_code)

        print(f"Rolled back: HTTP {add('tea', 'tea')}, messages on the broker: {messages()}")
        # Had the rollback left a reservation, all of these would count as duplicates.
        for name in ("bread", "milk", "tea"):
            print(f"Committed:   HTTP {add(name)}, messages on the broker: {messages()}")

        cluster.start_workers("A")
        stage.until(lambda: stage.notes("indexed"), "the index")
        add("jam")
        stage.until(lambda: len(stage.notes("indexed")) > 1, "the next index")
        for line in stage.notes("indexed"):
            print("Indexed:", ", ".join(line["names"]))


if __name__ == "__main__":
    main()
