"""`pytest --knobs-pretend CARD`: the hooks that the plugin adds while a card is pretended."""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Iterator
from typing import Any

import pytest

import knobs
from knobs.backends.bridge import pretending
from knobs.backends.kernels import cards
from knobs.backends.pretend import CannotPretend, findings, pretence
from knobs.core import environ
from knobs.namespaces import runtime


class Pretending:
    """Pretends `name` until pytest ends. It reports, unless a `knobs run` or xdist's controller above it does."""

    def __init__(self, config: pytest.Config, name: str) -> None:
        self._card = cards.load(name)
        self._file: str | None = None
        self._report: findings.Report | None = None
        stack = contextlib.ExitStack()
        config.add_cleanup(stack.close)
        if findings.job_file() is None:
            self._file = stack.enter_context(findings.new_job_file())
            environ.setenv(findings.VARIABLE, self._file)
            stack.callback(environ.setenv, findings.VARIABLE, None)
        knobs.install()
        stack.enter_context(runtime.scope(pretend=cards.from_anywhere(name)))

    def pytest_report_header(self) -> str:
        return f"knobs: {pretence.announcement(self._card, runtime.skip_launches)}"

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self) -> Generator[None, None, None]:
        with _skipping_what_needs_the_card():
            return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        with _skipping_what_needs_the_card():
            return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        """Wait for the compiles, before xdist tells its controller that this worker is done."""
        pretending.finish(waits=session.exitstatus != pytest.ExitCode.INTERRUPTED)
        result = yield
        if self._file is not None:
            self._report = findings.Report(findings.read(self._file))
            if self._report.failures and session.exitstatus == pytest.ExitCode.OK:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED
        return result

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for line in self._report.lines(self._card.name) if self._report else ():
            terminalreporter.write_line(f"knobs: {line}")


@contextlib.contextmanager
def _skipping_what_needs_the_card() -> Iterator[None]:
    """Skip the test if it ends in `CannotPretend`, or if it caught that error of a kernel and so proves nothing."""
    unrun = pretence.current.unrun if pretence.current else []
    unrun.clear()
    try:
        yield
    except (Exception, pytest.fail.Exception) as error:
        unrun += [str(each) for each in _causes(error) if isinstance(each, CannotPretend)]
        if not unrun:
            raise
    if unrun:
        raise pytest.skip.Exception(" ".join(unrun[0].split()), _use_item_location=True)


def _causes(error: BaseException) -> list[BaseException]:
    """Return an error, and all the errors that caused it or were being handled when it was raised."""
    chain = [error]
    for each in chain:
        chain += [cause for cause in (each.__cause__, each.__context__) if cause is not None and cause not in chain]
    return chain
