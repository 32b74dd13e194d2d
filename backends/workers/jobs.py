"""One candidate's compile, in a thread of this process.

The launching thread has already run the front end. This thread makes the ordinary call of `triton.compile` with that
output, so locks, tiers, listeners and errors are the ordinary ones. Only after a miss does a worker make the files. If
it cannot, the thread goes on and makes them itself.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from knobs.backends import log
from knobs.backends.adapters import triton
from knobs.backends.kernels import compiling
from knobs.backends.workers import limits
from knobs.backends.workers.limits import NO_LIMITS, Limits, Needs
from knobs.backends.workers.messages import Midway, Request
from knobs.backends.workers.sharing import SharedCompile, SharedCompiles

if TYPE_CHECKING:
    from knobs.backends.workers.pool import Answer

_one_at_a_time = threading.RLock()


class Candidate(Protocol):
    """One candidate's compile, as the bridge has captured it.

    All methods but `compile` and `enter_thread` run in the launching thread.
    """

    src: triton.Source

    def announce(self) -> bool:
        """Call the hook that comes before a compile. Return `False` if it refuses."""

    def prepare(self, missing: Callable[[str], None]) -> Any:
        """Return the kernel if a folder of the cache has it.

        Otherwise call `missing` with its key, run the front end, and return `None`.
        """

    def compile(self, manager: Callable[[compiling.Compile, Any], Any]) -> Any:
        """Call `triton.compile` in the context of the launch. `manager` is that of a `compiling.Preset`."""

    def enter_thread(self) -> None:
        """Give this thread the launch's device."""

    def reject(self, error: BaseException) -> None:
        """Forget the compile, and have the launches of this tuning raise the error. Any other launch compiles."""

    def deliver(self, kernel: triton.CompiledKernel | None, error: BaseException | None, is_lost: bool = False) -> None:
        """Keep the kernel or the error for the launch; with neither, forget the compile.

        With `is_lost`, every later launch raises the error too.
        """


class Cancelled(BaseException):
    """Ends a compile that is no longer needed. It is no `Exception`, which a tier would take for its own fault."""


class _Locked(BaseException):
    """Ends a compile whose lock another process or thread holds."""


class Job:
    """The compile of one candidate, and its outcome. With no `candidate`, there is nothing to compile ahead."""

    def __init__(self, config: triton.Config, candidate: Candidate | None, limits: Limits = NO_LIMITS) -> None:
        self.config, self.candidate, self.limits = config, candidate, limits
        self.needs = Needs()
        self.is_past_a_limit = False
        self.kernel: triton.CompiledKernel | None = None
        self.error: BaseException | None = None
        self.cancelled = False
        self.put_off = False
        """Whether `run_here` has left it to another process, once."""
        self.needs_compiling = False
        """Whether `prepare` has left only the later stages to do."""
        self._began = self._ended = 0.0

    @property
    def seconds(self) -> float:
        """How long the compile has run, or ran; 0 before it begins."""
        return (self._ended or time.monotonic()) - self._began if self._began else 0.0

    def begin(self) -> None:
        """Start the job's clock, unless that runs already. The wait for a worker to start does not count."""
        self.check()
        self._began = self._began or time.monotonic()

    def check(self) -> None:
        """Raise `Cancelled` if the job has been cancelled."""
        if self.cancelled:
            raise Cancelled

    def judge(self, key: str, needs: Needs) -> None:
        """Note what the TTGIR needs. If that is past a limit, store it and raise."""
        self.needs = needs
        if self.limits.error_for(needs) is not None:
            limits.remember(key, needs)
            self._raise_if_past_a_limit(needs)

    def _raise_if_past_a_limit(self, needs: Needs) -> None:
        """If these needs are past a limit, mark the job so and raise `OutOfResources` or `WouldSpill`."""
        if self.limits.error_for(needs) is not None:
            self.needs, self.is_past_a_limit = needs, True
            raise self.limits.error_for(needs)  # type: ignore[misc]

    def _recall(self, key: str) -> None:
        """Raise if an earlier compile of this key was stopped for needs that are past this job's limits too."""
        if self.limits != NO_LIMITS:
            self._raise_if_past_a_limit(limits.recall(key))

    def prepare(self) -> None:
        """Do all that must happen in the launching thread: call the hook, look in the folders, run the front end."""
        try:
            if self.candidate is not None and self.candidate.announce():
                self.kernel = self.candidate.prepare(self._recall)
                self.needs_compiling = self.kernel is None
        except Exception as error:
            self.error = _without_frames(error)

    def run_here(self) -> bool:
        """Compile in the launching thread. Return `False`, the first time only, if someone else has the lock."""

        def interpose(call: compiling.Compile, manager: Any) -> Any:
            call.waiting = give_way
            return _Judging(self, call, manager)

        def give_way() -> None:
            if not self.put_off:
                self.put_off = True
                raise _Locked

        try:
            assert self.candidate is not None
            self.kernel = self.candidate.compile(interpose)
        except _Locked:
            return False
        except Exception as error:
            self.error = _without_frames(error)
        return True

    def run(self, shared: SharedCompiles, pause: Callable[[], None], resume: Callable[[], None]) -> None:
        """Compile in this thread, by way of a worker if possible.

        `pause` is called while another process or thread has the kernel's lock, and `resume` before compiling.
        """
        assert self.candidate is not None
        try:
            with contextlib.ExitStack() as stack:

                def interpose(call: compiling.Compile, manager: Any) -> _Delegating:
                    return _Delegating(self, call, manager, stack, shared, pause, resume)

                self.kernel = self.candidate.compile(interpose)
        except BaseException as error:
            self.error = _without_frames(error)
        self._ended = time.monotonic()


def _without_frames(error: BaseException) -> BaseException:
    """Return the error without its tracebacks: it may be kept for long, and its frames hold the launch's tensors."""
    chain = [error]
    for each in chain:
        each.__traceback__ = None
        chain += [other for other in (each.__cause__, each.__context__) if other is not None and other not in chain]
    return error


class _Judging:
    """A proxy for the cache manager of a job's compile. It stops a compile in this process that is past a limit."""

    def __init__(self, job: Job, call: compiling.Compile, manager: Any) -> None:
        self._job, self._call, self._manager = job, call, manager
        call.is_given_up = lambda: job.is_past_a_limit or job.cancelled

    def __getattr__(self, name: str) -> Any:
        return getattr(self._manager, name)

    def put(self, data: Any, filename: str, *args: Any, **kwargs: Any) -> Any:
        """Store a file. Raise if the job was cancelled, or if the file is a TTGIR that is past a limit."""
        self._job.check()
        path = self._manager.put(data, filename, *args, **kwargs)  # first, since it may find the key outdated
        if filename.endswith(".ttgir"):
            self._job.judge(self._call.hash, self._job.limits.measure(self._call, data))
        return path


class _Delegating(_Judging):
    """A proxy that has a worker make the files at a miss."""

    def __init__(
        self,
        job: Job,
        call: compiling.Compile,
        manager: Any,
        stack: contextlib.ExitStack,
        shared: SharedCompiles,
        pause: Callable[[], None],
        resume: Callable[[], None],
    ) -> None:
        super().__init__(job, call, manager)
        self._stack, self._shared, self._pause, self._resume = stack, shared, pause, resume

    def get_group(self, filename: str) -> Any:
        """Return the cached files.

        At a miss, end the compile with a worker's files by raising `Delivered`. If no worker can make them, return the
        miss, so that this thread compiles.
        """
        self._job.check()
        self._call.waiting = self._waiting
        group = self._manager.get_group(filename)
        self._call.waiting = lambda: None
        if not group:
            self._call.delegated = True
            self._resume()
            reason = self._delegate(filename)
            log.info("compiling %s in a thread, not in a worker: %s", self._call.src.name, reason)
            self._job.begin()
            self._call.delegated = False
            self._job.candidate.enter_thread()  # type: ignore[union-attr]
            if not triton.compiles_safely_in_threads():  # Its compiler is not made for threads.
                self._stack.enter_context(_one_at_a_time)
        return group

    def _waiting(self) -> None:
        """Start the job's clock, and give its turn to another job while someone else has the kernel's lock."""
        self._job.begin()
        self._pause()

    def _delegate(self, filename: str) -> str:
        """End the compile with a worker's files, or else return why not.

        A compile that failed there runs again here.
        """
        from knobs.backends.workers import sending

        try:
            answer = self._from_a_worker(sending.request_for(self._call))
        except sending.CannotSend as error:
            return str(error)
        if answer.result.files is not None:
            sending.deliver(self._call, self._manager, filename, answer)
        return str(answer.result.refusal)

    def _from_a_worker(self, request: Request) -> Answer:
        """Return a worker's answer. After the TTGIR the worker stops, if that is past a limit or another has it too."""
        from knobs.backends.workers import sending

        job = self._job
        shared: SharedCompile | None = None

        def goes_on(midway: Midway) -> bool:
            nonlocal shared
            job.needs = midway.needs
            if job.limits.error_for(midway.needs) is None and shared is None:
                shared = self._shared.join(job, request, midway.digest)
            return shared is not None and shared.owner is job

        answer = None
        try:
            answer = sending.send(request._replace(limits=job.limits), check=job.check, begin=job.begin, advise=goes_on)
        finally:
            if shared is not None and shared.owner is job:
                shared.end(answer and answer.result)
        if not answer.result.early_files:
            return answer
        job.judge(request.key, job.needs)
        assert shared is not None
        self._pause()
        completed = shared.complete(request, answer.result, job.check)
        if completed is not None:
            log.debug("%s has the code of another candidate", job.config)
            return answer._replace(result=completed)
        self._resume()
        return sending.send(request, check=job.check)
