"""Fake live cameras whose frames are supplied by the test."""

import queue

import numpy as np

from millscan.ingest.stream import Grab
from tests.helpers import wait_until

PLACEHOLDER_CAMERA_SETTINGS = {"rtsp": {"url": "rtsp://127.0.0.1/never-opened"}, "mm_per_px": 1}


class FakeCameras:
    """Cameras that yield the grabs that a test enqueues, and raise an enqueued exception."""

    def __init__(self):
        self._queues = {}

    def get_queue(self, name):
        """Return the input queue of camera `name`."""
        return self._queues.setdefault(name, queue.Queue())

    def send(self, name, *items):
        """Enqueue images, grabs or exceptions, and wait until camera `name` has processed them."""
        for item in items:
            self.get_queue(name).put(Grab(item) if isinstance(item, np.ndarray) else item)
        wait_until(lambda: not self.get_queue(name).unfinished_tasks)

    def connect(self, name):
        """Yield the grabs of camera `name`, or None while its queue is empty."""
        while True:
            try:
                item = self.get_queue(name).get(timeout=0.02)
            except queue.Empty:
                yield None
                continue
            try:
                if isinstance(item, Exception):
                    raise item
                yield item
            finally:
                self.get_queue(name).task_done()
