"""One process that asks for kernels, checks each, and brings faults on itself and the others.

An audit hook sees each file operation that is about to happen in the cache's folder, whichever cache makes it. That is
where the faults strike, so each falls inside a cache operation of a live job.
"""

import contextlib
import os
import re
import shutil
import signal
import sys
import threading
import traceback
import warnings

import triton

from faulting.workload import KNOBS, TEXTS

OPERATIONS = {"open", "os.rename", "os.link", "os.remove", "os.mkdir", "os.rmdir", "os.utime", "os.scandir"}
KEY = re.compile("[A-Z2-7]{52}")

# The chance of each fault: between two requests, and at one file operation. Those that cost a compile are rare.
EDIT, KNOB_CHANGE = 0.5, 0.5
TUNING = 0.1  # the share of requests that tune a kernel
AT_AN_OPERATION = {
    "kill": 0.0025,
    "stop": 0.02,
    "flipped bit": 0.03,
    "cut file": 0.012,
    "deleted file": 0.012,
    "deleted entry": 0.001,
    "damaged state file": 0.006,
    "damaged Redis value": 0.0002,
    "full disk": 0.1,
    "knob change in a request": 0.004,
}
# The timer's signal has no handler, so it kills as SIGKILL does, and can fall between any two instructions.
KILL, KILL_WITHIN = signal.SIGALRM, 300e-6


class Job:
    def __init__(self, workload, right, disk, server, random, report):
        self.workload, self.right, self.disk, self.server = workload, right, disk, server
        self.random, self.report = random, report
        self.cache = disk / "cache"
        self.armed, self.key, self.flipper = False, None, None

    def run(self):
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_: "remote cache" in str(message) and self.report("met Redis failing")
        if not self.server:  # Stock Triton's kernels raise again in `__del__` after each failure to load.
            sys.unraisablehook = lambda _: None
        self.workload.load(self.workload.path.read_text())
        for number in range(len(KNOBS)):
            self.workload.switch(number, self.random.random() < 0.5)
        triton.knobs.compilation.listener = lambda *, cache_hit, **_: cache_hit or self.report("compiled")
        sys.addaudithook(self.before_operation)
        while True:
            changes = []
            if self.random.random() < EDIT:
                self.workload.edit((self.workload.version + self.random.randrange(1, len(TEXTS))) % len(TEXTS))
                changes.append("edit")
            if self.random.random() < KNOB_CHANGE:
                self.flip_knob(self.random.randrange(len(KNOBS)))
                changes.append("knob change")
            self.request(changes)

    def request(self, changes):
        """`changes` have landed once a binary comes back that has to show them."""
        asked, self.key, self.flipper = self.workload.variant, None, None
        tuned = self.random.random() < TUNING
        try:
            self.armed = True
            try:
                binaries = self.workload.binaries(tuned)
            finally:
                self.armed = False
                signal.setitimer(signal.ITIMER_REAL, 0)
                if self.flipper:
                    self.flipper.join()
                free_disk(self.disk, os.getpid())
        except Exception:
            self.report("stopped job", traceback.format_exc())
            return
        for change in changes:
            self.report(change)
        for binary in binaries:
            if binary not in (*self.right[asked], *self.right[self.workload.variant]):
                other = [variant for variant, digests in self.right.items() if binary in digests]
                self.report("wrong binary", f"asked for {asked}, and got {other[0] if other else 'a damaged one'}")
            self.report("checked")
        if tuned:
            self.report("tuned")

    def before_operation(self, event, arguments):
        if not self.armed or threading.current_thread() is not threading.main_thread():
            return
        if event != "fcntl.flock" and not (event in OPERATIONS and str(arguments[0]).startswith(str(self.cache))):
            return
        key = KEY.search(str(arguments[0]))
        if key:
            self.key = self.key or key[0]
        creates = event == "open" and arguments[2] & (os.O_ACCMODE | os.O_APPEND) == os.O_WRONLY
        self.armed = False
        try:
            for fault, chance in AT_AN_OPERATION.items():
                if self.random.random() < chance and (creates or fault != "full disk"):
                    with contextlib.suppress(OSError):  # What it aimed at was not there, so it does not count.
                        if getattr(self, fault.lower().replace(" ", "_"))():
                            self.report(fault)
        finally:
            self.armed = True

    # Each fault returns whether it landed. Kills and stops are counted by the parent, which sees them happen.

    def kill(self):
        signal.setitimer(signal.ITIMER_REAL, self.random.uniform(1e-6, KILL_WITHIN))

    def stop(self):
        os.kill(os.getpid(), signal.SIGSTOP)

    def file_of_the_entry(self):
        return self.pick((self.cache / str(self.key)).iterdir())

    def pick(self, paths):
        found = sorted(path for path in paths if path.is_file() and path.stat().st_size)
        if not found:
            raise FileNotFoundError
        return self.random.choice(found)

    def flipped_bit(self, path=None):
        with open(path or self.file_of_the_entry(), "r+b", buffering=0) as file:
            at = int(self.random.random() * os.fstat(file.fileno()).st_size)
            byte = os.pread(file.fileno(), 1, at)
            return byte and os.pwrite(file.fileno(), bytes([byte[0] ^ 1 << self.random.randrange(8)]), at)

    def cut_file(self, path=None):
        path = path or self.file_of_the_entry()
        os.truncate(path, int(self.random.choice([0, self.random.random()]) * path.stat().st_size))
        return True

    def deleted_file(self, path=None):
        (path or self.file_of_the_entry()).unlink()
        return True

    def deleted_entry(self):
        shutil.rmtree(self.file_of_the_entry().parent)
        return True

    def damaged_state_file(self):
        state = self.cache / ".knobs"
        path = self.pick([*state.glob("*"), *state.glob("why/*"), *state.glob("memo*/*")])
        return self.random.choice([self.flipped_bit, self.cut_file, self.deleted_file])(path)

    def damaged_redis_value(self):
        return bool(self.server and self.key) and self.server.damage(self.key, self.random)

    def full_disk(self):
        """Just before a file is made and written. The disk stays full until this request ends."""
        free = os.statvfs(self.disk).f_bavail
        if not free:
            return False
        with open(self.disk / f"filler-{os.getpid()}", "ab") as filler:
            os.posix_fallocate(filler.fileno(), filler.tell(), free * os.statvfs(self.disk).f_frsize)
        return not os.statvfs(self.disk).f_bavail

    def knob_change_in_a_request(self):
        """By another thread. The binary of either moment is right, but it must not reach the key of the other."""
        if self.flipper:
            return False
        self.flipper = threading.Thread(target=self.flip_knob, args=[self.random.randrange(len(KNOBS))])
        self.flipper.start()
        self.flipper.join(0.1)
        return not self.flipper.is_alive()

    def flip_knob(self, number):
        self.workload.switch(number, not self.workload.switches[number])


def free_disk(disk, pid):
    (disk / f"filler-{pid}").unlink(missing_ok=True)
