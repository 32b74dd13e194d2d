// The Python module that loads kernels and launches them. One launcher serves every signature.
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <dlfcn.h>
#include <stddef.h>
#include <structmember.h>
#include <sys/syscall.h>

#include "measure.h"
#include "pool.h"

#define LEADING 9 // what Triton passes before a kernel's own arguments: see `launch`

static PyObject *is_cpu_name, *threads_name, *calls_name;
static i64 launch_count;

// A kernel in memory. It is never unloaded: Python keeps one for each distinct binary.
struct function {
  const struct kernel *kernel;
  f64 program_ns;
};

typedef struct {
  PyObject_HEAD
  vectorcallfunc call;
  PyObject *layout; // bytes, one for each argument: see `Signature.layout` in launch.py
  PyObject *signature, *settings, *hook_chain;
  i64 default_threads;
  int whole_storage; // see `Signature.addresses_storages`
} Launcher;

// The arguments of one launch, as they are being read.
struct reader {
  Launcher *launcher;
  const struct kernel *kernel;
  const char *layout;
  union argument *values;
  struct tensor *tensors; // one for each value, or NULL if the kernel checks no bounds
  Py_ssize_t position, filled; // how many of the user's arguments and of the kernel's values are read
};

// Returns 1 if a tensor is on another device, or on an error. An object that does not say is taken to be on the CPU.
// `triton.reinterpret` keeps the tensor that says in its `base`.
static int is_elsewhere(PyObject *object) {
  PyObject *is_cpu = PyObject_GetAttr(object, is_cpu_name);
  if (!is_cpu && drop_mismatch()) {
    PyObject *base = PyObject_GetAttrString(object, "base");
    is_cpu = base ? PyObject_GetAttr(base, is_cpu_name) : NULL;
    Py_XDECREF(base);
  }
  Py_XDECREF(is_cpu);
  return is_cpu ? is_cpu == Py_False : !drop_mismatch();
}

// Reads the address of a tensor, a number or None. Like each `read_` function, it returns 0, or -1 if it cannot.
static int read_pointer(PyObject *object, i64 *address) {
  if (object == Py_None) {
    *address = 0;
    return 0;
  }
  if (!PyLong_Check(object) && is_elsewhere(object)) return -1;
  PyObject *number = PyLong_Check(object) ? Py_NewRef(object) : PyObject_CallMethodNoArgs(object, data_ptr_name);
  if (!number) return -1;
  *address = PyLong_AsUnsignedLongLong(number);
  Py_DECREF(number);
  return *address == -1 && PyErr_Occurred() ? -1 : 0;
}

// Calls a method of `Signature` that raises an error, and returns -1.
static int refuse(Launcher *self, const char *method, PyObject *arguments) {
  PyObject *callable = arguments ? PyObject_GetAttrString(self->signature, method) : NULL;
  if (callable) Py_XDECREF(PyObject_CallObject(callable, arguments));
  Py_XDECREF(callable);
  Py_XDECREF(arguments);
  return -1;
}

// Reads the kernel's next value, and measures it if it is a tensor whose bounds are checked.
static int read_value(struct reader *reader, PyObject *object) {
  char kind = reader->kernel->arguments[reader->filled];
  if (!kind) return -1;
  union argument *value = &reader->values[reader->filled];
  struct tensor *tensor = reader->tensors ? &reader->tensors[reader->filled] : NULL;
  reader->filled++;
  if (tensor) tensor->state = NO_POINTER;
  if (kind == 'f') {
    value->real = PyFloat_AsDouble(object);
    return value->real == -1 && PyErr_Occurred() ? -1 : 0;
  }
  if (kind == 'i') {
    value->integer = PyLong_AsUnsignedLongLongMask(object);
    return value->integer == -1 && PyErr_Occurred() ? -1 : 0;
  }
  if (read_pointer(object, &value->integer)) return -1;
  if (!tensor) return 0;
  tensor->position = reader->position, tensor->pointer = value->integer;
  return measure(object, tensor, reader->launcher->whole_storage);
}

// Reads one of the user's arguments, which gives the kernel no value, one or several.
static int read_argument(struct reader *reader, PyObject *object) {
  int status = 0;
  char code = *reader->layout;
  if (code) reader->layout++;
  switch (code) {
  case '-':
    return 0;
  case 'v':
    return read_value(reader, object);
  case '(':
    if (!PyTuple_Check(object)) return -1;
    for (Py_ssize_t i = 0; !status && i < PyTuple_GET_SIZE(object); i++)
      status = read_argument(reader, PyTuple_GET_ITEM(object, i));
    if (status || *reader->layout != ')') return -1;
    reader->layout++;
    return 0;
  case 'd': {
    PyObject *parts = PyObject_CallMethod(reader->launcher->signature, "descriptor_parts", "(O)", object);
    if (!parts) return -1;
    for (Py_ssize_t i = 0; !status && i < PyTuple_Size(parts); i++)
      status = read_value(reader, PyTuple_GET_ITEM(parts, i));
    Py_DECREF(parts);
    return status;
  }
  default:
    return -1;
  }
}

// Reads all of the user's arguments, and raises for one that does not fit.
static int read_arguments(struct reader *reader, PyObject *const *args, Py_ssize_t count) {
  for (; reader->position < count; reader->position++)
    if (read_argument(reader, args[reader->position])) {
      if (!drop_mismatch()) return -1;
      return refuse(reader->launcher, "refuse_argument", Py_BuildValue("nO", reader->position, args[reader->position]));
    }
  if (*reader->layout || reader->kernel->arguments[reader->filled])
    return refuse(reader->launcher, "refuse_count", Py_BuildValue("(n)", count));
  for (Py_ssize_t i = 0; reader->kernel->checks_bounds == CHECK_ALL && i < reader->filled; i++)
    if (reader->tensors[i].state == UNKNOWN_SIZE) {
      int position = reader->tensors[i].position;
      return refuse(reader->launcher, "refuse_unknown_size", Py_BuildValue("iO", position, args[position]));
    }
  return 0;
}

static int read_grid(Launcher *self, PyObject *const *args, struct job *job) {
  job->total = 1;
  for (int axis = 0; axis < 3; axis++) {
    long long extent = PyLong_AsLongLong(args[axis]);
    if (extent < 0 || extent > INT32_MAX || __builtin_mul_overflow(job->total, extent, &job->total) ||
        job->total > INT64_MAX / 16) {
      return drop_mismatch() ? refuse(self, "refuse_grid", PyTuple_Pack(3, args[0], args[1], args[2])) : -1;
    }
    job->first.grid[axis] = extent;
  }
  return 0;
}

static int read_threads(Launcher *self, struct job *job) {
  if (job->total < 2) {
    job->threads = 1;
    return 0;
  }
  PyObject *threads = PyObject_GetAttr(self->settings, threads_name);
  if (!threads) return -1;
  job->threads = threads == Py_None ? self->default_threads : PyLong_AsLongLong(threads);
  Py_DECREF(threads);
  if (job->threads < 1) job->threads = 1;
  return PyErr_Occurred() ? -1 : 0;
}

// Calls a launch hook of Triton's, if there is one. Returns -1 if it raised.
static int call_hook(Launcher *self, PyObject *hook, PyObject *metadata) {
  if (hook == Py_None) return 0;
  if ((PyObject *)Py_TYPE(hook) == self->hook_chain) { // usually empty, and then not worth a call into Python
    PyObject *calls = PyObject_GetAttr(hook, calls_name);
    int any = calls ? PyObject_IsTrue(calls) : -1;
    Py_XDECREF(calls);
    if (any <= 0) return any;
  }
  PyObject *result = PyObject_CallOneArg(hook, metadata);
  Py_XDECREF(result);
  return result ? 0 : -1;
}

// Runs the handlers of the signals that have come, and returns whether one raised. Python runs them in its main
// thread alone, so no other takes the GIL for this.
static int handler_raised(struct watch *watch) {
  if (syscall(SYS_gettid) != getpid()) return 0;
  PyEval_RestoreThread(watch->context);
  int raised = PyErr_CheckSignals() != 0;
  PyEval_SaveThread();
  return raised;
}

// Raises the error for a program that failed, and returns -1.
static int report(Launcher *self, const struct program *culprit) {
  const i32 *id = culprit->id;
  struct failure failure = culprit->failure;
  const struct access *access = failure.access;
  if (!access)
    return refuse(self, "report", Py_BuildValue("(iii)is", id[0], id[1], id[2], failure.kind, failure.message));
  const struct tensor *meant = meant_tensor(culprit->bounds, access, failure.address);
  PyObject *tensor = meant ? Py_BuildValue("iKKK", meant->position, meant->pointer, meant->start, meant->span)
                           : Py_NewRef(Py_None);
  return refuse(self, "report_access",
                Py_BuildValue("(iii)iKI(si)N", id[0], id[1], id[2], access->kind, failure.address, access->size,
                              access->file, access->line, tensor));
}

// Runs the grid without the GIL. Returns -1 if a program failed or a signal handler raised.
static int run(Launcher *self, struct function *function, struct job *job, const struct reader *reader) {
  struct bounds bounds = {reader->tensors, reader->tensors ? reader->filled : 0};
  struct range ranges[bounds.count + 1];
  for (i64 i = 0; i < bounds.count; i++) ranges[i] = range_of(&bounds.tensors[i]);
  job->first.ranges = ranges, job->first.bounds = &bounds, job->first.allows = allows;
  launch_count++;
  struct watch watch = {handler_raised};
  if (job->total) {
    f64 program_ns = function->program_ns;
    watch.context = PyEval_SaveThread();
    run_job(job, &program_ns, &watch);
    PyEval_RestoreThread(watch.context);
    function->program_ns = program_ns;
  }
  if (!job->failed) return 0;
  return watch.gave_up ? -1 : report(self, &job->culprit);
}

// Launches a kernel. Triton calls it as
// launcher(x, y, z, stream, function, packed_metadata, launch_metadata, enter_hook, exit_hook, *arguments)
static PyObject *launch(PyObject *callable, PyObject *const *args, size_t flagged_count, PyObject *keywords) {
  Launcher *self = (Launcher *)callable;
  Py_ssize_t count = PyVectorcall_NARGS(flagged_count) - LEADING;
  if (count < 0 || keywords)
    return PyErr_Format(PyExc_TypeError, "A launcher takes %d or more positional arguments.", LEADING);
  struct function *function = PyLong_AsVoidPtr(args[4]);
  if (!function) return PyErr_Format(PyExc_TypeError, "%R is not a kernel that the CPU backend has loaded.", args[4]);

  const struct kernel *kernel = function->kernel;
  size_t value_count = strlen(kernel->arguments);
  union argument values[value_count + 1];
  struct tensor tensors[value_count + 1];
  struct job job = {.kernel = kernel, .first = {.arguments = values, .launch_failed = &job.failed}};
  struct reader reader = {self, kernel, PyBytes_AS_STRING(self->layout), values};
  if (kernel->checks_bounds != CHECK_NOTHING) reader.tensors = tensors;
  int failed = read_grid(self, args, &job) || read_threads(self, &job) ||
               read_arguments(&reader, args + LEADING, count) || call_hook(self, args[7], args[6]) ||
               run(self, function, &job, &reader) || call_hook(self, args[8], args[6]);
  return failed ? NULL : Py_NewRef(Py_None);
}

// Makes a launcher: Launcher(layout, signature, settings, hook_chain, default_threads, whole_storage)
static PyObject *new_launcher(PyTypeObject *type, PyObject *args, PyObject *keywords) {
  PyObject *layout, *signature, *settings, *hook_chain;
  long long threads;
  int whole_storage;
  if (!PyArg_ParseTuple(args, "SOOOLp", &layout, &signature, &settings, &hook_chain, &threads, &whole_storage))
    return NULL;
  Launcher *self = (Launcher *)type->tp_alloc(type, 0);
  if (!self) return NULL;
  self->call = launch, self->default_threads = threads, self->whole_storage = whole_storage;
  self->layout = Py_NewRef(layout), self->signature = Py_NewRef(signature);
  self->settings = Py_NewRef(settings), self->hook_chain = Py_NewRef(hook_chain);
  return (PyObject *)self;
}

static void free_launcher(PyObject *object) {
  Launcher *self = (Launcher *)object;
  Py_DECREF(self->layout);
  Py_DECREF(self->signature);
  Py_DECREF(self->settings);
  Py_DECREF(self->hook_chain);
  Py_TYPE(object)->tp_free(object);
}

static PyTypeObject launcher_type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "knobs_cpu.Launcher",
    .tp_basicsize = sizeof(Launcher),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(Launcher, call),
    .tp_call = PyVectorcall_Call,
    .tp_new = new_launcher,
    .tp_dealloc = free_launcher,
};

// Loads the kernel at `path`. Returns its handle, and the instruction sets that it needs.
static PyObject *load(PyObject *module, PyObject *path) {
  if (!PyBytes_Check(path)) return PyErr_Format(PyExc_TypeError, "The path must be bytes.");
  void *library = dlopen(PyBytes_AS_STRING(path), RTLD_NOW | RTLD_LOCAL);
  const struct kernel *kernel = library ? dlsym(library, "knobs_kernel") : NULL;
  if (!kernel) return PyErr_Format(PyExc_OSError, "%s", dlerror());
  if (kernel->abi != KNOBS_ABI)
    return PyErr_Format(PyExc_OSError, "it has format %d, and this release runs format %d", kernel->abi, KNOBS_ABI);
  struct function *function = malloc(sizeof *function);
  if (!function) return PyErr_NoMemory();
  *function = (struct function){kernel, WORTH_HELP_NS};
  return Py_BuildValue("Ns", PyLong_FromVoidPtr(function), kernel->features);
}

static PyObject *launches(PyObject *module, PyObject *unused) { return PyLong_FromLongLong(launch_count); }

static PyMethodDef methods[] = {{"load", load, METH_O}, {"launches", launches, METH_NOARGS}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "knobs_cpu", NULL, -1, methods};

PyMODINIT_FUNC PyInit_knobs_cpu(void) {
  if (set_up_pool()) return PyErr_NoMemory();
  is_cpu_name = PyUnicode_InternFromString("is_cpu");
  threads_name = PyUnicode_InternFromString("threads"), calls_name = PyUnicode_InternFromString("calls");
  if (PyErr_Occurred() || set_up_measuring()) return NULL;
  PyObject *module = PyModule_Create(&definition);
  if (module && PyModule_AddType(module, &launcher_type)) Py_CLEAR(module);
  return module;
}
