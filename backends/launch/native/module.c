// The Python module of the short launch path. One build serves every kernel, backend and release of Triton.
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>

#ifdef Py_GIL_DISABLED
#error "The short launch path relies on the GIL, and loading it would turn that on."
#endif

#include "work.h"
#include "facts.h"
#include "shortcuts.h"
#include "function.h"
#include "decorators.h"

static PyObject *through(struct call c) {
  static PyObject *(*const ways[])(struct work *, struct call *) = {
      through_function, through_autotuner, through_heuristics};
  if (Py_EnterRecursiveCall(" in a launch")) return NULL;
  struct work *w = begin();
  PyObject *result = w ? end(w, ways[c.method](w, &c)) : NULL;
  Py_LeaveRecursiveCall();
  return result;
}

// `kernel.run(...)`, without passing the arguments on again if nobody has put another `run` in the place of Triton's.
static PyObject *descend(PyObject *kernel, PyObject *args, PyObject *kwargs, PyObject *grid) {
  PyObject *run = PyObject_GetAttr(kernel, names.run), *result;
  if (!run) return NULL;
  long method = PyMethod_Check(run) ? 0 : METHODS;
  while (method < METHODS && PyMethod_GET_FUNCTION(run) != PyList_GET_ITEM(given.known, method)) method++;
  PyObject *steps_for = PyList_GET_ITEM(given.steps_for, 0);
  if (method < METHODS && steps_for != Py_None) { // A kernel with a rule, or under a recorder, goes by Python.
    PyObject *steps = PyObject_CallFunction(steps_for, "lO", method, PyMethod_GET_SELF(run));
    if (!steps) return Py_DECREF(run), NULL;
    if (steps != Py_None) method = METHODS;
    Py_DECREF(steps);
  }
  if (method < METHODS) result = through((struct call){method, PyMethod_GET_SELF(run), args, kwargs, grid});
  else result = PyObject_Vectorcall(given.elsewhere, LIST(run, kernel, args, kwargs, grid), 5, NULL);
  Py_DECREF(run);
  return result;
}

static int is_call(PyObject *const *a, Py_ssize_t count) {
  if (count == 4 && PyTuple_Check(a[1]) && PyDict_Check(a[2]) && given.elsewhere) return 1;
  return PyErr_SetString(PyExc_TypeError, "The short launch path was called wrongly."), 0;
}

// launch(kernel, args, kwargs, grid): `kernel[grid](*args, **kwargs)`
static PyObject *launch(PyObject *module, PyObject *const *a, Py_ssize_t count) {
  return is_call(a, count) ? descend(a[0], a[1], a[2], a[3]) : NULL;
}

// run(kernel, args, kwargs, method): that method's `run(kernel, *args, **kwargs)`
static PyObject *run(PyObject *module, PyObject *const *a, Py_ssize_t count) {
  if (!is_call(a, count)) return NULL;
  long method = PyLong_AsLong(a[3]);
  if (method < 0 || method >= METHODS) return PyErr_Format(PyExc_ValueError, "There is no method %R.", a[3]);
  return through((struct call){method, a[0], a[1], a[2], given.absent});
}

// configure(settings), with some or all. No value is ever let go of, since a launch in another thread may be using it.
static PyObject *configure(PyObject *module, PyObject *settings) {
  PyObject *value;
#define READ(name) if ((value = PyDict_GetItemString(settings, #name))) given.name = Py_NewRef(value);
  SETTINGS(READ)
  Py_RETURN_NONE;
}

#define FAST(name) {#name, (PyCFunction)(void (*)(void))name, METH_FASTCALL}
static PyMethodDef methods[] = {FAST(run), FAST(launch), {"configure", configure, METH_O}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "knobs_launch", NULL, -1, methods};

PyMODINIT_FUNC PyInit_knobs_launch(void) {
#define INTERN(name) if (!(names.name = PyUnicode_InternFromString(#name))) return NULL;
  NAMES(INTERN)
  return PyModule_Create(&definition);
}
