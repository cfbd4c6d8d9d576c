import argparse
import os
import platform
from importlib.metadata import version
from pkgutil import resolve_name

from tests.support.servers import Redis

#: Each benchmark's module.
BENCHMARKS = {
    "cycle": "cycle",
    "throughput": "tasks",
    "drain": "tasks",
    "line": "line",
    "length": "line",
    "rates": "rates",
    "waiters": "growth",
    "leases": "growth",
    "sweeps": "growth",
    "memory": "tasks",
    "stores": "cycle",
    "natives": "cycle",
    "renewals": "cycle",
}

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("names", nargs="*", help=f"any of {', '.join(BENCHMARKS)}; by default all")
names = parser.parse_args().names or list(BENCHMARKS)
if unknown := set(names) - set(BENCHMARKS):
    parser.error(f"there is no benchmark {unknown.pop()!r}")

with Redis() as server:
    os.environ["BENCHMARK_REDIS"] = server.url  # Read on import, here and in the workers.
    print(
        f"Python {platform.python_version()}, Celery {version('celery')}, "
        f"redis-py {version('redis')}, Redis {server.client.info()['redis_version']}, "
        f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}"
    )
    for name in names:
        server.client.flushall()
        resolve_name(f"benchmarks.{BENCHMARKS[name]}:{name}")()
