"""What mypy and pyright must make of a user's code. Never run. An ignore that a checker does not need is an error."""

import enum
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Literal, Optional

from typing_extensions import assert_type

import knobs


class Colour(enum.Enum):
    RED = "red"


def names() -> list[str]:
    return []


class server_knobs(knobs.base_knobs):
    workers = knobs.env_int("APP_WORKERS", 4)
    quota = knobs.env_opt_size("APP_QUOTA")
    wait = knobs.env_duration("APP_WAIT", "1s")
    tags = knobs.env_list("APP_TAGS")

    mode = knobs.env_choice("APP_MODE", "a", ("a", "b"))
    maybe = knobs.env_choice("APP_MAYBE", None, ("a", "b"))
    derived = knobs.env_choice("APP_DERIVED", lambda: "a", ("a", "b"))
    spelt_out: knobs.env_choice[Literal["a", "b"]] = knobs.env_choice("APP_SPELT_OUT", "a", ("a", "b"))
    wide: knobs.env_choice[str] = knobs.env_choice("APP_WIDE", "a", ("a", "b"))
    computed = knobs.env_choice("APP_COMPUTED", "a", names())
    warps = knobs.env_choice("APP_WARPS", 4, (4, 8))
    colour = knobs.env_choice("APP_COLOUR", Colour.RED, Colour)
    tint = knobs.env_choice("APP_TINT", None, Colour)

    rounding = knobs.env_typed("APP_ROUNDING", Literal["fast", "exact"], "exact")
    level = knobs.env_typed("APP_LEVEL", Literal[1, 2], None)
    port = knobs.env_typed("APP_PORT", int | str, 80)
    limit = knobs.env_typed("APP_LIMIT", int | None, 1)
    older = knobs.env_typed("APP_OLDER", Optional[float], None)  # noqa: UP045
    count = knobs.env_typed("APP_COUNT", int, None)
    bounded = knobs.env_typed("APP_BOUNDED", Annotated[int, "a bound"], 1)
    sizes = knobs.env_typed("APP_SIZES", list[int], [])
    modes = knobs.env_typed("APP_MODES", list[Literal["a", "b"]], ["a"])


class wider_knobs(knobs.cache_knobs):
    shards = knobs.env_int("APP_SHARDS", 1)


server = knobs.register("server", server_knobs())


@knobs.cache.scope(dir="x")
def decorated(count: int) -> str:
    return str(count)


def reads() -> None:
    assert_type(decorated(1), str)
    assert_type(server.workers, int)
    assert_type(server.quota, int | None)
    assert_type(server.wait, float)
    assert_type(server.tags, list[str])
    assert_type(server.copy(), server_knobs)

    assert_type(server.mode, Literal["a", "b"])
    assert_type(server.maybe, Literal["a", "b"] | None)
    assert_type(server.derived, Literal["a", "b"])
    assert_type(server.spelt_out, Literal["a", "b"])
    assert_type(server.wide, str)
    assert_type(server.computed, str)
    assert_type(server.warps + server.workers, int)
    assert_type(server.colour, Colour)
    assert_type(server.tint, Colour | None)

    assert_type(server.rounding, Literal["fast", "exact"])
    assert_type(server.level, Literal[1, 2] | None)
    assert_type(server.port, int | str)
    assert_type(server.limit, int | None)
    assert_type(server.older, float | None)
    assert_type(server.count, int | None)
    assert_type(server.bounded, int)
    assert_type(server.sizes, list[int])
    assert_type(server.modes, list[Literal["a", "b"]])

    assert_type(knobs.cache.dir, str)
    assert_type(knobs.cache.on_miss, Literal["compile", "warn", "error"])
    assert_type(knobs.runtime.debug, bool)
    assert_type(knobs.amd.use_block_pingpong, bool | None)
    assert_type(knobs.nvidia.ptxas, knobs.NvidiaTool)
    assert_type(knobs.nvidia.libdevice_path, str | None)
    assert_type(knobs.compilation.listener, knobs.CompilationListener | None)
    assert_type(knobs.runtime.launch_enter_hook, knobs.HookChain[knobs.LaunchHook])
    assert_type(knobs.explain("cache.dir").origin, str)


def writes(hook: knobs.LaunchHook, group: Callable[[], int]) -> None:
    knobs.cache.dir = Path("x")
    knobs.cache.dir = knobs.env
    knobs.cache.on_miss = "error"
    knobs.language.fp32_default = None
    knobs.nvidia.ptxas = "/opt/ptxas"
    knobs.nvidia.libdevice_path = None
    knobs.propagate_env = False
    server.quota = "10GB"
    del knobs.nvidia.ptxas
    with (
        knobs.cache.scope(),
        knobs.cache.scope(dir=Path("x"), max_size="1GB", on_miss="warn", lock_timeout=timedelta(1), layers=["a"]),
        knobs.runtime.local(debug=knobs.env, override_arch=None, launch_enter_hook=hook),
        knobs.runtime.scope(backend="cpu"),
        knobs.autotuning.scope(group=group),
        knobs.scope({"server.workers": 1}),
        server.scope(workers=1),
        wider_knobs().scope(shards=2, dir="x"),
    ):
        pass


def slips() -> None:
    knobs.runtime.debug = "yes"  # type: ignore[assignment]
    knobs.cache.dir = None  # type: ignore[assignment]
    knobs.cache.dri = "x"  # type: ignore[attr-defined]
    print(knobs.cahce)  # type: ignore[attr-defined]
    knobs.compilation.listener = len  # type: ignore[assignment]

    knobs.cache.on_miss = "eror"  # type: ignore[assignment]
    knobs.autotuning.together = "on"  # type: ignore[assignment]
    knobs.language.fp32_default = "fp32"  # type: ignore[assignment]
    server.mode = "c"  # type: ignore[assignment]
    server.rounding = "slow"  # type: ignore[assignment]
    server.port = 1.5  # type: ignore[assignment]

    knobs.cache.scope(dri="x")  # type: ignore[call-arg]
    knobs.cache.scope(debug=True)  # type: ignore[call-arg]
    knobs.cache.scope(dir=3)  # type: ignore[arg-type]
    knobs.cache.scope(on_miss="eror")  # type: ignore[arg-type]
    knobs.cache.copy().scope(dri="x")  # type: ignore[call-arg]
    knobs.runtime.scope(launch_enter_hook=3)  # type: ignore[arg-type]
    knobs.runtime.local(debgu=True)  # type: ignore[call-arg]
    knobs.runtime.local(debug="yes")  # type: ignore[arg-type]
    knobs.runtime.local(backend="cpu")  # type: ignore[call-arg]
