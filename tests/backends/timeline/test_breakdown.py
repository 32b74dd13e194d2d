import pytest

from knobs.backends.timeline import breakdown, spans
from knobs.backends.timeline.spans import BUILD, COMPILE, GRAPH, IMPORT, LOAD, TUNE, WAIT, Span


def span(kind, start, end, name="", process=1, thread=None, thread_name="MainThread", role=""):
    return Span(kind, start * 10**9, end * 10**9, process, thread or process, thread_name, role, name)


def divided(*given):
    found = breakdown.of(sorted(given, key=lambda each: (each.start, -each.end)), 0)
    assert sum(found.parts.values()) == pytest.approx(found.total)
    return found._replace(parts={part: seconds for part, seconds in found.parts.items() if seconds})


def test_each_moment_goes_to_the_innermost_span_until_the_last_load():
    found = divided(
        span(IMPORT, 1, 3, "torch.nn"),
        span(TUNE, 4, 14, "attend"),
        span(WAIT, 4, 8),
        span(GRAPH, 14, 20, "step"),
        span(IMPORT, 14, 15, "sympy"),
        span(COMPILE, 16, 19, "fused"),
        span(BUILD, 17, 18, "launcher"),
        span(LOAD, 20, 21, "fused"),
        span(IMPORT, 30, 40, "matplotlib"),
    )
    assert found.total == 21
    assert found.parts == {
        "imports": 3,
        "waiting for compiles": 7,
        "tuning": 6,
        "loading": 1,
        "torch.compile": 2,
        "the rest": 2,
    }
    assert found.kernels == {"attend": 10, "fused": 4} and found.functions == {"step": 2}
    assert found.modules == {"torch": 2, "sympy": 1, "matplotlib": 0}


def test_ranks_share_a_moment_and_helpers_count_only_while_they_are_idle():
    found = divided(
        span(IMPORT, 0, 4, "torch", process=9),
        span(TUNE, 2, 8, "attend", process=1),
        span(COMPILE, 2, 6, "attend", process=2),
        span(COMPILE, 0, 50, "attend", process=3, role="worker of rank 0"),
        span(COMPILE, 0, 60, "attend", process=1, thread=4, thread_name="knobs"),
    )
    assert found.parts == {"imports": 2, "waiting for compiles": 2, "tuning": 4}


def test_a_job_that_only_imports_has_no_start_and_cut_lines_are_passed_over(tmp_path):
    whole = span(IMPORT, 1, 2, "torch")
    (tmp_path / "timeline").write_bytes(b"\nload\t12\xff\n" + "\t".join(map(str, whole)).encode() + b"\ntune\t1\t")
    assert spans.read(tmp_path / "timeline") == [whole]
    assert breakdown.of([whole], 0) is None
