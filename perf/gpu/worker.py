"""A job's process: `python -m perf.gpu.worker probe`, `constants`, `check NAME` or `speed NAME`.

Each imports only what it needs, so that the probe and the constants do without PyTorch.
"""

import faulthandler
import signal
import sys

from perf.gpu.plan import SHAPES


def main(arguments: list[str]) -> None:
    match arguments:
        case ["probe"]:
            from perf.gpu.microbenchmarks import probe

            probe()
        case ["constants"]:
            from perf.gpu.microbenchmarks import measure_constants

            measure_constants()
        case ["check" | "speed" as job, name] if name in SHAPES:
            from perf.gpu.speed import measure

            measure(SHAPES[name], timed=job == "speed")
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    faulthandler.register(signal.SIGTERM, chain=True)  # shows where a job that timed out was
    main(sys.argv[1:])
