"""The clock under a slow host, which a simulated queue injects. All times are in ms."""

import functools
import statistics

import pytest
from triton.runtime import driver

from knobs.backends.autotune.search.clock import Clock

CLEAR, KERNEL = 0.06, 0.01


class Queue:
    """`host` is the present, and `device` is when all that has been queued will be done."""

    def __init__(self):
        self.host = self.device = self.clears = 0
        queue = self

        class Event:
            def __init__(self, enable_timing):
                self.at = None

            def record(self):
                self.at = queue.put(0)

            def query(self):
                return self.at <= queue.host

            def elapsed_time(self, end):
                return end.at - self.at

        self.Event = Event

    def put(self, work, host_time=0.005):
        self.host += host_time
        self.device = max(self.device, self.host) + work
        return self.device

    def clear(self, cache):
        self.clears += 1
        self.put(CLEAR)

    def synchronize(self):
        self.host = max(self.host, self.device)


@pytest.fixture
def queue(monkeypatch):
    queue = Queue()
    monkeypatch.setattr(driver.active, "get_device_interface", lambda: queue)
    monkeypatch.setattr(driver.active, "clear_cache", queue.clear)
    return queue


@pytest.mark.parametrize(("host_time", "most_clears"), [(0.02, 1), (0.1, 2), (0.3, 8)])
def test_the_hosts_time_does_not_count(queue, host_time, most_clears):
    times = Clock().times([functools.partial(queue.put, KERNEL, host_time)] * 20)
    assert statistics.median(times) == pytest.approx(KERNEL) and queue.clears <= 3 + 22 * most_clears


def test_a_launch_that_waits_for_the_device_gets_no_more_clears_in_the_end(queue):
    Clock().times([queue.synchronize] * 60)
    assert queue.clears < 100


def test_a_clock_for_ranks_in_step_launches_exactly_as_often_as_asked(queue):
    launches = []
    Clock(may_repeat=False).times([lambda: launches.append(queue.synchronize())] * 4)
    assert len(launches) == 4
