"""Loads the dashboard's pages in the background, to time them and their effect on lateness."""

import itertools
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.request import ProxyHandler, build_opener

from benchmarks.trials.trial import Trial
from raftsched.bench.rig import Figures

PAGES = {
    "overview": "/?horizon=24h",
    "queues": "/queues",
    "tasks": "/tasks",
    "queued": "/tasks?state=queued",
    "no_match": "/tasks?type=unknown",
    "dead_letters": "/dead-letters",
}
# This pause gives the load of six browsers that each refresh every three seconds.
PAUSE_S = 0.5


@contextmanager
def browsing(trial: Trial) -> Iterator[Figures]:
    """Loads the pages in turn, at least once each. The figures are each page's longest wait."""
    figures: Figures = {}
    done, browser = threading.Event(), build_opener(ProxyHandler({}))

    def browse() -> None:
        for name in itertools.cycle(PAGES):
            start_s = time.monotonic()
            with browser.open(trial.cluster.nodes[0].dashboard_url + PAGES[name]) as page:
                page.read()
            took_ms = (time.monotonic() - start_s) * 1000
            figures[f"{name}_ms"] = max(figures.get(f"{name}_ms", 0), took_ms)
            if done.wait(PAUSE_S) and len(figures) == len(PAGES):
                return

    with ThreadPoolExecutor(1) as thread:
        browsed = thread.submit(browse)
        try:
            yield figures
        finally:
            done.set()
        browsed.result()
