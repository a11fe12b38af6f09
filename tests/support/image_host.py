"""A host of images that shows how far the server has got with a request, and can hold it there."""

import select
import threading

from PIL import Image

from support.images import encoded, image_part
from support.loopback import LoopbackServer

ALLOW_HOST = ["--allowed-media-domains", "127.0.0.1"]
RED = encoded(Image.new("RGB", (64, 64), "red"))


class ImageHost(LoopbackServer):
    """Serves a red image at every path. For /held, it waits until release() or until the caller disconnects."""

    def __init__(self):
        super().__init__()
        self.events = []  # each path as it is requested, and "dropped" for each held download that was given up
        self._changed = threading.Condition()
        self._released = threading.Event()

    def part(self, path):
        return image_part(self.url + path)

    def release(self):
        self._released.set()

    def wait_for(self, event, count):
        with self._changed:
            assert self._changed.wait_for(lambda: self.events.count(event) >= count, 60), self.events

    def _record(self, event):
        with self._changed:
            self.events.append(event)
            self._changed.notify_all()

    def answer(self, exchange):
        self._record(exchange.path)
        while exchange.path == "/held" and not self._released.is_set():
            if select.select([exchange.connection], [], [], 0.02)[0]:
                self._record("dropped")
                return
        exchange.reply(200, RED)

    def __exit__(self, *details):
        self.release()
        super().__exit__(*details)
