import logging
import threading
from contextlib import contextmanager

from tests.support.processes import PATIENCE


@contextmanager
def when_logged(text, action):
    """Runs `action` on another thread once Feeder logs `text`, which it must."""
    thread = threading.Thread(target=action)

    def watch(record):
        if text in record.getMessage() and thread.ident is None:
            thread.start()
        return True

    log = logging.getLogger("feeder")
    log.addFilter(watch)
    try:
        yield
    finally:
        log.removeFilter(watch)
    assert thread.ident is not None, f"{text!r} was never logged"
    thread.join(PATIENCE)
