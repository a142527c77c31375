"""A progress bar for jobs that turn out to be long."""

import sys
import threading
from typing import Any

DELAY = 3.0  # seconds before it appears


def progress_bar(unit: str, total: int | None = None) -> Any:
    """A tqdm bar, which shows in a terminal or a notebook, and never in a log."""
    import tqdm  # imported late, to keep it out of the import of jaxsmooth

    class Bar(tqdm.tqdm):
        monitor_interval = 0  # no thread of its own

    Bar.set_lock(threading.RLock())  # tqdm's own lock would fix the start method of multiprocessing
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    in_notebook = hasattr(shell, "kernel")
    # The plain bar redraws in a notebook too, and unlike the widget needs no further package.
    disable = False if in_notebook else None
    return Bar(total=total, unit=f" {unit}", unit_scale=True, delay=DELAY, leave=False, disable=disable)
