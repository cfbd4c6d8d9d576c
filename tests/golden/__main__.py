"""Records every trace, into `traces/` or into the folder that is given."""

import importlib
import pkgutil
import sys
from pathlib import Path

from tests.golden import scenarios
from tests.golden.clock import freeze


def main(folder):
    with freeze() as clock:
        # Only now, because the package reads the clocks as it is imported.
        from tests.golden.world import record

        for group in pkgutil.iter_modules(scenarios.__path__):
            module = importlib.import_module(f"{scenarios.__name__}.{group.name}")
            traces = [record(scenario, clock) for scenario in scenarios.of(module)]
            (folder / f"{group.name}.txt").write_text("\n".join(traces))


main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent / "traces")
