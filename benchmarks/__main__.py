import argparse
import os
import platform
import time
from importlib.metadata import version
from pkgutil import resolve_name

from benchmarks import sites

#: Each benchmark's module.
BENCHMARKS = {
    "cycle": "cycle",
    "stores": "cycle",
    "rivals": "rivals",
    "tasks": "tasks",
    "interfaces": "interfaces",
    "commands": "commands",
    "growth": "growth",
    "contention": "growth",
    "backlog": "backlog",
    "rates": "limits",
    "tenants": "limits",
    "slots": "limits",
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Prints Markdown tables.")
parser.add_argument(
    "names", nargs="*", help=f"any of {', '.join(BENCHMARKS)}; by default all but backlog"
)
# Filling three stores with 100,000 keys takes minutes.
names = parser.parse_args().names or [name for name in BENCHMARKS if name != "backlog"]
if unknown := set(names) - set(BENCHMARKS):
    parser.error(f"there is no benchmark {unknown.pop()!r}")

with sites.servers:
    print(
        f"Python {platform.python_version()}, Celery {version('celery')}, "
        f"redis-py {version('redis')}, Redis {sites.redis().client.info()['redis_version']}, "
        f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}"
    )
    for name in (name for name in BENCHMARKS if name in names):  # `cycle` must find only one app.
        print(f"\n## {name}", flush=True)
        started = time.monotonic()
        resolve_name(f"benchmarks.{BENCHMARKS[name]}:{name}")()
        print(f"\nThis took {time.monotonic() - started:.0f} s.")
