"""The Ray engine: a thin actor for each stage, the queues, and the coordinator."""

import os

import millscan  # noqa: F401  (the import disables Ray's usage reporting)

# Ray reads this once, on import. "0" keeps an embedded Ray on loopback, also on Linux.
if not os.environ.get("MILLSCAN_JOINS_CLUSTER"):
    os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
