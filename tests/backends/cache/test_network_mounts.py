"""What NFS and SMB clients answer, injected into processes that stand for machines."""

import errno
import fcntl
import os
import stat

import pytest

import knobs
from tests.backends.cache.support import FORK, finished, key, root, start, store, tallied
from tests.backends.cache.test_locks import get_or_make, holder


def refuse_flock(answer):
    """`answer` gets a lock file's descriptor and the real call, and returns an error number or nothing."""
    real = fcntl.flock

    def flock(fd, how):
        if not stat.S_ISREG(os.fstat(fd).st_mode) or how == fcntl.LOCK_UN:
            return real(fd, how)
        if code := answer(fd, how, lambda: real(fd, how)):
            raise OSError(code, os.strerror(code))

    fcntl.flock = flock


def smb():
    def answer(fd, how, lock):
        try:
            lock()
        except BlockingIOError:
            return errno.EACCES

    refuse_flock(answer)


def unlinked_files_are_stale():
    refuse_flock(lambda fd, how, lock: lock() if os.fstat(fd).st_nlink else errno.ESTALE)


def lock_files_are_another_users():
    real = os.open

    def open_(path, flags, *more, **options):
        if flags & os.O_RDWR and os.path.exists(path):
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(path, flags, *more, **options)

    def answer(fd, how, lock):
        return errno.EBADF if how & fcntl.LOCK_EX and not fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_RDWR else lock()

    os.open = open_
    refuse_flock(answer)


def failed_look_ups_are_remembered():
    real, absent = os.open, set()

    def open_(path, flags, *more, **options):
        absent.difference_update([each for each in absent if os.path.dirname(each) == path])
        try:
            if path in absent and not flags & os.O_CREAT:
                raise FileNotFoundError(errno.ENOENT, "remembered")
            return real(path, flags, *more, **options)
        except FileNotFoundError:
            absent.add(path)
            raise

    make = os.mkdir
    os.open, os.mkdir = open_, lambda path, *more: absent.discard(path) or make(path, *more)


MOUNTS = [smb, unlinked_files_are_stale, lock_files_are_another_users, failed_look_ups_are_remembered]


@pytest.mark.parametrize("mount", MOUNTS)
def test_machines_make_each_entry_once_and_warn_of_nothing(tmp_path, mount):
    barrier = FORK.Barrier(3)
    knobs.cache.lock_timeout = 20
    store(9)

    def machine():
        mount()
        for number in range(4):
            barrier.wait(30)
            get_or_make(number, tmp_path / "log")

    assert finished(*[start(machine) for _ in range(3)]) == [0] * 3
    assert sorted(tallied(tmp_path / "log")) == list("0123")


def test_the_lock_that_another_user_died_with_is_taken_over():
    def other_user():
        lock_files_are_another_users()
        store()

    (process := holder()).kill()
    finished(process)
    assert finished(start(other_user)) == [0] and not (root() / ".knobs/locks" / key()).exists()


def test_a_mount_on_which_every_lock_is_stale_has_no_flock():
    def machine():
        refuse_flock(lambda *_: errno.ESTALE)
        with pytest.warns(knobs.KnobWarning, match="refuses flock"):
            store()

    assert finished(start(machine)) == [0]
