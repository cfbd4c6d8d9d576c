"""For ``--include``: the real Sentry client, with its reports written to the lab's history."""

import json
from pathlib import Path

import sentry_sdk
from sentry_sdk.integrations.celery import CeleryIntegration
from sentry_sdk.transport import Transport

from tests.support.worker_app import settings


class Capture(Transport):
    def capture_envelope(self, envelope):
        for item in envelope.items:
            if item.type == "check_in":
                check_in = item.payload.json
                _record(check_in["monitor_slug"], check_in["status"], id=check_in["check_in_id"])
        if event := envelope.get_event():
            errors = [error["type"] for error in event.get("exception", {}).get("values", ())]
            _record("sentry", "report", what=errors or event.get("logentry"))


def _record(name, event, **more):
    with (Path(settings["folder"]) / "history").open("a") as history:
        history.write(json.dumps({"name": name, "event": event, **more}) + "\n")


sentry_sdk.init(
    dsn="http://key@127.0.0.1/1",
    transport=Capture,
    integrations=[CeleryIntegration(monitor_beat_tasks=True)],
    auto_enabling_integrations=False,
)
