"""Imported by a lab's workers, which then sign each message and refuse any that is not signed."""

from tests.support.worker_app import app

app.setup_security()
