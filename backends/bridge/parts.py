"""The parts of the bridge, in the order in which they are applied and their listeners hear of a compile.

Each is a module of this package with `apply(patches)`. Beside its name stands what is lost if it does not fit the
installed Triton, for the warning.
"""

# From the first write, `scope`, `local`, `load` or `install()`.
ATTACHED = {
    "digests": "each process hashes a chosen ptxas or libdevice afresh",
    "later_knobs": "a knob that is new in this Triton is not in the key, and a changed default may be ignored",
    "views": "Triton sees only the knobs that reach it through the environment",
    "native": "Triton's C++ may read a variable differently from its knob",
    "compiling": "a changed knob may return a binary that was compiled before the change",
    "line_info": "compilation.disable_line_info cannot differ for one thread or kernel",
    "parsing": "on some Pythons, kernels that compile in threads may fail with a SystemError",
    "lasting": "a plugin that is loaded by a call, or a switch that LLVM keeps, is not in the key",
    "overrides": "nothing warns of an override file in the wrong folder",
    "dumps": "dumps get no folders that are named by kernel and variant",
    "other_manager": "nothing warns of a knob that only our cache obeys",
    "memory": "kernels in memory do not follow a changed knob",
    "rules": "a launch ignores the settings for single kernels",
    "launching": "a launch takes a few percent longer",
    "ptxas": "a change of ptxas or its options may be ignored, and an old ptxas ends the process",
    "libraries": "a change of libcuda, libhip or libdevice may be ignored",
    "build": "Triton's drivers keep their own builder, and a changed build knob may be ignored",
    "compiler_secrets": "ptxas gets secret knobs in its environment",
    "interpreter": "runtime.interpret works only when set before `import triton`",
    "inductor": "torch.compile may reuse a graph, or compile in a worker, without a changed knob",
    "artifacts": "torch.compiler.precompile may refuse our files, or leave Triton's kernels out",
    "cpu": "the CPU backend cannot be selected",
    "autotune": "autotuned kernels keep Triton's own store, and our `autotuning` knobs are ignored",
    "testing": "tests cannot count compiles",
    "kernel_names": "`knobs bisect` cannot name a kernel",
    "why": "cache.on_miss has no effect, and `knobs why` learns nothing",
    "record": "cache.record has no effect",
    "loading": "kernels cannot be preloaded, and runtime.on_load has no effect",
}

# From `install()` until `uninstall()`.
INSTALLED: dict[str, str] = {
    "cache": "Triton keeps its own cache manager",
    "ahead": "the candidates of an autotuned kernel compile one after another",
    "inductor_kernels": "torch.compile keeps its kernels in its own folder, and loads them unchecked",
    "inductor_graphs": "the graphs of torch.compile stay in its own folder",
    "inductor_tuning": "the tuning results of torch.compile stay in its own folder",
    "fast_launch": "a launch takes as long as without knobs",
    "remote_manager": "an outage stops a job that uses Triton's own RemoteCacheManager",
}

# Parts that are not even imported until the program has imported this module, to keep `install()` quick.
AWAITED = {
    "artifacts": "torch.compiler._runtime_cache",
    **dict.fromkeys(("inductor_kernels", "inductor_graphs", "inductor_tuning"), "torch._inductor"),
}
