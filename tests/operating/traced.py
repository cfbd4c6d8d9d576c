"""For ``--include``: writes each span to a file of the lab."""

from pathlib import Path

from opentelemetry.instrumentation.celery import CeleryInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

from celery_dlock import tracing
from tests.support.worker_app import settings

exporter = ConsoleSpanExporter(
    out=(Path(settings["folder"]) / "spans").open("a"),
    formatter=lambda span: span.to_json(indent=None) + "\n",
)
provider = TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(exporter))
CeleryInstrumentor().instrument(tracer_provider=provider)
tracing.enable(tracer_provider=provider)
