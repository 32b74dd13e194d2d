"""C sources and stand-in tools for the builder's tests."""

import shlex
import subprocess


def module_source(expression="1", *, name="probe", prelude=""):
    """A module whose `value()` returns a C expression. It declares what it needs, as Python.h is slow to compile."""
    return f"""
{prelude}
#ifdef __cplusplus
extern "C" {{
#endif
void *PyLong_FromLong(long);
void *PyModule_Create2(void *, int);
static void *value(void *self, void *unused) {{ return PyLong_FromLong({expression}); }}
static struct {{ const char *name; void *(*call)(void *, void *); int flags; const char *doc; }} methods[] = {{
    {{"value", value, 4, 0}}, {{0, 0, 0, 0}}}};
static struct {{ long head[5]; const char *name, *doc; long size; void *methods, *rest[4]; }} definition = {{
    {{1}}, "{name}", 0, -1, methods}};
void *PyInit_{name}(void) {{ return PyModule_Create2(&definition, 1013); }}
#ifdef __cplusplus
}}
#endif
"""


WITH_PYTHON_H = """#include <Python.h>
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "probe", PY_VERSION, -1, NULL};
PyMODINIT_FUNC PyInit_probe(void) { return PyModule_Create(&definition); }
"""


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


class CountingCompiler:
    """gcc behind a script that logs each run."""

    def __init__(self, folder, before=""):
        self.log = folder / "runs.log"
        self.path = script(
            folder / "counting-cc", f'echo "$*" >> {shlex.quote(str(self.log))}\n{before}\nexec gcc "$@"'
        )

    @property
    def runs(self):
        return self.log.read_text().splitlines() if self.log.exists() else []


def shared_library(path, code, *flags):
    path.parent.mkdir(parents=True, exist_ok=True)
    command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", path, f"-Wl,-soname,{path.name}", *flags]
    subprocess.run(command, input=code, text=True, check=True)
    return path


def static_library(path, code):
    path.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["gcc", "-c", "-fPIC", "-xc", "-", "-o", f"{path}.o"], input=code, text=True, check=True)
    path.unlink(missing_ok=True)
    subprocess.run(["ar", "rcs", path, f"{path}.o"], check=True)
    return path
