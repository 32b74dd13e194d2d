"""The declarations of Triton's knobs and ours, one file a namespace."""

from knobs.core.registry import register
from knobs.namespaces._amd import amd_knobs as amd_knobs
from knobs.namespaces._autotuning import autotuning_knobs as autotuning_knobs
from knobs.namespaces._build import build_knobs as build_knobs
from knobs.namespaces._cache import cache_knobs as cache_knobs
from knobs.namespaces._compilation import compilation_knobs as compilation_knobs
from knobs.namespaces._cpu import cpu_knobs as cpu_knobs
from knobs.namespaces._language import language_knobs as language_knobs
from knobs.namespaces._nvidia import nvidia_knobs as nvidia_knobs
from knobs.namespaces._proton import proton_knobs as proton_knobs
from knobs.namespaces._redis import redis_knobs as redis_knobs
from knobs.namespaces._runtime import runtime_knobs as runtime_knobs

cache = register("cache", cache_knobs())
redis = register("redis", redis_knobs())
build = register("build", build_knobs())
compilation = register("compilation", compilation_knobs())
autotuning = register("autotuning", autotuning_knobs())
runtime = register("runtime", runtime_knobs())
language = register("language", language_knobs())
nvidia = register("nvidia", nvidia_knobs())
amd = register("amd", amd_knobs())
cpu = register("cpu", cpu_knobs())
proton = register("proton", proton_knobs())
