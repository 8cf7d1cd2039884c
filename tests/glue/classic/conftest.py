import concurrent.futures
import contextlib
import re

import pytest

from glueq.common.notices import logger


@pytest.fixture
def when_listening(monkeypatch):
    """Starts clients once a run in this process has said which port it bound.

    A client is a function of the port. It runs in a thread, or returns a process to look after.
    """
    with concurrent.futures.ThreadPoolExecutor(2) as threads, contextlib.ExitStack() as processes:

        def arrange(in_threads=(), in_processes=()):
            clients = []

            def hear(record):
                if match := re.search(r"waiting for the classic .*:(\d+)$", record.getMessage()):
                    port = int(match[1])
                    clients.extend(threads.submit(each, port) for each in in_threads)
                    clients.extend(processes.enter_context(each(port)) for each in in_processes)
                return True

            monkeypatch.setattr(logger, "filters", [*logger.filters, hear])
            return clients

        yield arrange
