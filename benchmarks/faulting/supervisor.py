"""Keeps the jobs running, continues the stopped ones, takes Redis down now and then, and counts."""

import collections
import json
import os
import random
import sched
import select
import shutil
import signal
import tempfile
import time
import traceback

from faulting.job import AT_AN_OPERATION, KILL, free_disk

FAULTS = (*AT_AN_OPERATION, "edit", "knob change", "Redis stall", "Redis crash")
FAILURES = ("wrong binary", "stopped job")

PATIENCE = 0.25  # seconds, for cache.lock_timeout, redis.timeout and redis.lease
DEADLINE = 20  # seconds without a kernel after which a job counts as stopped; our own stops are added
FAULTS_BETWEEN_OUTAGES = 2000  # Each is a crash and then a stall, and costs many compiles.


class Supervisor:
    def __init__(self, make_job, disk, scratch, server, seed):
        self.make_job, self.disk, self.scratch, self.server = make_job, disk, scratch, server
        self.random = random.Random(seed)
        self.counts, self.failures = collections.Counter(), []
        self.deadlines, self.later = {}, sched.scheduler()
        self.outage, self.outage_was_met, self.next_outage = None, False, 300
        self.reader, self.writer = os.pipe()
        self.unread = b""

    @property
    def landed(self):
        return sum(self.counts[fault] for fault in FAULTS)

    def is_done(self, faults):
        """A short run goes on a little for the rare kinds. One in which next to nothing works ends early."""
        has_every_kind = not self.server or all(self.counts[fault] for fault in FAULTS)
        return self.landed >= (faults if has_every_kind else 10 * faults) or self.counts["stopped job"] >= faults

    def run(self, faults, processes, show_progress):
        try:
            while not self.is_done(faults):
                while len(self.deadlines) < processes:
                    self.start_job()
                self.read_reports(0.003)
                self.watch_jobs()
                self.later.run(blocking=False)
                if self.server and not self.outage and self.landed >= self.next_outage:
                    self.start_outage()
                show_progress(self.landed)
        finally:
            for pid in list(self.deadlines):
                self.end_job(pid)
        self.read_reports(0)

    def start_job(self):
        seed = self.random.getrandbits(64)
        pid = os.fork()
        if pid:
            self.deadlines[pid] = time.monotonic() + DEADLINE
            return
        try:
            os.close(self.reader)  # so that a job ends with its parent
            os.environ["TMPDIR"] = tempfile.tempdir = str(self.scratch / str(os.getpid()))
            os.mkdir(tempfile.tempdir)
            self.make_job(random.Random(seed), self.report).run()
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(1)

    def report(self, kind, detail=""):
        """In a job. The line is short enough to be written in one piece."""
        os.write(self.writer, json.dumps([os.getpid(), kind, detail[-2500:]]).encode() + b"\n")

    def read_reports(self, seconds):
        time.sleep(seconds)
        while select.select([self.reader], [], [], 0)[0]:
            *lines, self.unread = (self.unread + os.read(self.reader, 2**16)).split(b"\n")
            for pid, kind, detail in map(json.loads, lines):
                if kind == "met Redis failing":
                    self.outage_was_met = True
                    continue
                self.count(kind, detail)
                if kind in ("checked", "stopped job") and pid in self.deadlines:
                    self.deadlines[pid] = time.monotonic() + DEADLINE

    def count(self, kind, detail=""):
        self.counts[kind] += 1
        if kind in FAILURES and self.counts[kind] <= 5:
            self.failures.append(f"{kind}: {detail}")

    def watch_jobs(self):
        for pid, deadline in list(self.deadlines.items()):
            changed, status = os.waitpid(pid, os.WNOHANG | os.WUNTRACED)
            if not changed:
                if time.monotonic() > deadline:
                    self.count("stopped job", f"no kernel for {DEADLINE} s")
                    self.end_job(pid)
            elif os.WIFSTOPPED(status):
                self.count("stop")
                seconds = 2 * PATIENCE if self.random.random() < 0.005 else self.random.uniform(0, 0.004)
                self.deadlines[pid] += seconds
                self.later.enter(seconds, 0, self.resume, [pid])
            else:
                code = os.waitstatus_to_exitcode(status)
                self.count("kill" if code == -KILL else "stopped job", f"it ended with status {code}")
                self.clear_up(pid)

    def resume(self, pid):
        if pid in self.deadlines:
            os.kill(pid, signal.SIGCONT)

    def end_job(self, pid):
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        self.clear_up(pid)

    def clear_up(self, pid):
        """Only what lies outside the cache. What a dead job left in there is the cache's to deal with."""
        del self.deadlines[pid]
        free_disk(self.disk, pid)
        shutil.rmtree(self.scratch / str(pid), ignore_errors=True)

    def start_outage(self):
        stalls = (self.counts["Redis stall"] + self.counts["Redis crash"]) % 2
        self.outage, self.outage_was_met = "Redis stall" if stalls else "Redis crash", False
        end = self.server.stall() if stalls else self.server.crash()
        self.later.enter(1.5 * PATIENCE if stalls else 0.03, 0, self.end_outage, [end])

    def end_outage(self, end):
        """It has landed only if a job ran into it."""
        self.counts[self.outage] += self.outage_was_met
        end()
        if self.outage == "Redis stall" and self.outage_was_met:
            self.next_outage = self.landed + FAULTS_BETWEEN_OUTAGES
        self.outage = None
