import pytest

import knobs
from knobs.sources.checks import findings, misspelt


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("TRITON_CACHE_DIRR", "TRITON_CACHE_DIR"),
        ("TRITON_CACHEDIR", "TRITON_CACHE_DIR"),
        ("TRITION_DEBUG", "TRITON_DEBUG"),
        ("TRITON_INTERPERT", "TRITON_INTERPRET"),
        ("TRITON_INTERPRETER", "TRITON_INTERPRET"),
        ("triton_debug", "TRITON_DEBUG"),
        ("KNOBS_CACHE_DIR", "TRITON_CACHE_DIR"),
        ("KNOBS_CACHE_MAXIMUM_SIZE", "KNOBS_CACHE_MAX_SIZE"),
        ("TRITON_CACHE_MAX_SIZE", "KNOBS_CACHE_MAX_SIZE"),
    ],
)
def test_near_misses(name, meant):
    (finding,) = misspelt([(name, "here")])
    assert finding.message.endswith(f"Did you mean {meant!r}?")


def test_other_products_are_left_alone():
    names = "TRITON_HOST TRITON_PORT TRITON_URL TRITON_SERVER_VERSION TRITON_MODEL_REPOSITORY TRITON_BUILD_WITH_CCACHE"
    names += " TRITON_CACHE_SIZE TORCHINDUCTOR_CACHE_DIR CUDA_HOME CD CXXFLAGS LLVM_DIR KNOBS_INSTALL KNOBS_FROM_FILES"
    assert list(misspelt((name, "here") for name in names.split())) == []


CONTRADICTIONS = [
    {"runtime.interpret": "1", "runtime.backend": "cpu"},
    {"runtime.interpret": "1", "compilation.dump_ir": "1"},
    {"compilation.disable_line_info": "1", "compilation.use_ir_loc": "ttir"},
    {"compilation.disable_line_info": "1", "compilation.dump_ir_extract_di_local_variables": "1"},
    {"compilation.override": "1", "cache.override_dir": "/absent"},
    {"language.force_disable_fp_fusion": "1", "language.default_fp_fusion": "1"},
    {"amd.swap_mir_enable_misched": "1", "amd.swap_mir": ""},
    {"cache.dir": "/a", "cache.layers": "/b:/a/"},
    {"redis.url": "redis://:hunter2@host.invalid", "redis.host": "other.invalid"},
    {"redis.url": "redis://:hunter2@host.invalid", "redis.port": "1"},
    {"compilation.always_compile": "1", "cache.on_miss": "error"},
]


def test_the_defaults_contradict_nothing():
    assert findings() == []


@pytest.mark.parametrize("case", CONTRADICTIONS, ids="+".join)
def test_contradictions(case, monkeypatch):
    for name, text in case.items():
        monkeypatch.setenv(knobs.explain(name).variable, text)
    (message,) = [finding.message for finding in findings() if finding.kind == "conflict"]
    assert message.startswith(" and ".join(case)) and "hunter2" not in message


def test_an_invalid_value_is_reported_once_even_when_hidden(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "maybe")
    monkeypatch.setenv("TRITON_REDIS_PORT", "many")
    knobs.redis.port = 1
    assert [finding[:2] for finding in findings()] == [("invalid", "redis.port"), ("invalid", "runtime.interpret")]
