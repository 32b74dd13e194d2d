// What the short path is given by Python, and the references that one launch holds.

// The items of the dictionary that `configure` gets, from settings.py.
#define SETTINGS(X)                                                                                                    \
  X(chain) X(compiled_kernel) X(picks) X(all_kwargs) X(config_options) X(inspects) X(tensor) X(parameter) X(size)      \
  X(torchs_device) X(quick_device) X(known) X(steps_for) X(absent) X(plan_type) X(plan_for) X(names_type)              \
  X(names_for) X(dtype_texts) X(own_rules) X(constant_facts) X(argument_facts) X(changed) X(local_writes)              \
  X(surroundings) X(tuners_cache) X(renew) X(lookups) X(study) X(learn) X(methods) X(say) X(elsewhere)
// Attributes, keywords, and the reasons that reasons.py puts in words.
#define NAMES(X)                                                                                                       \
  X(__call__) X(_fields) X(_knobs_names) X(_knobs_nargs) X(_knobs_plan) X(_knobs_said) X(add_stages_inspection_hook)   \
  X(after_an_error) X(all_kwargs) X(arg_names) X(best_config) X(calls) X(configs) X(data_ptr) X(debug) X(dtype)        \
  X(fn) X(function) X(get_current_device) X(get_current_stream) X(get_device) X(grid) X(hook) X(keys) X(kwargs)        \
  X(launch) X(launch_enter_hook) X(launch_exit_hook) X(launch_metadata) X(original) X(packed_metadata) X(params)       \
  X(pre_hook) X(pre_run_hooks) X(run) X(too_many) X(used_global_vals) X(values) X(warmup)

#define FIELD(name) PyObject *name;
static struct { SETTINGS(FIELD) } given;
static struct { NAMES(FIELD) } names;

#define ITEM PyTuple_GET_ITEM

enum method { FUNCTION, AUTOTUNER, HEURISTICS, METHODS }; // the order of `RUNS` in known.py

// A call of one method's `run`. `kwargs` may be changed. `grid` is `given.absent` if it is among the keywords.
struct call {
  long method;
  PyObject *kernel, *args, *kwargs, *grid;
};

#define MAX_FACTS 1536 // a value has three at most
#define MAX_KEPT 64

// Once a step has raised, `failed` is set and every further one does nothing and gives NULL. So a function asks only
// before it looks into a result, and lets go of everything in one place.
struct work {
  int failed, kept_count, fact_count;
  PyObject *unknown; // the type of a value without facts, or `names.too_many`
  struct work *next_spare;
  PyObject *kept[MAX_KEPT], *facts[MAX_FACTS];
};

// They are too large for the stack of a thread in which launches nest, and are never freed.
static struct work *spare;

static struct work *begin(void) {
  struct work *w = spare ? spare : PyMem_Calloc(1, sizeof(struct work));
  if (!w) return (struct work *)PyErr_NoMemory();
  spare = w->next_spare, w->failed = w->kept_count = w->fact_count = 0, w->unknown = NULL;
  return w;
}

static void keep_only(struct work *w, int count) {
  while (w->kept_count > count) Py_DECREF(w->kept[--w->kept_count]);
}

static PyObject *end(struct work *w, PyObject *result) {
  result = w->failed ? NULL : Py_NewRef(result);
  while (w->fact_count) Py_DECREF(w->facts[--w->fact_count]);
  keep_only(w, 0);
  w->next_spare = spare, spare = w;
  return result;
}

// Takes a new reference until the end. A loop lets go with `keep_only` at each turn, so `MAX_KEPT` is enough.
static PyObject *keep(struct work *w, PyObject *object) {
  if (object) return w->kept[w->kept_count++] = object;
  return w->failed = 1, NULL;
}

#define STEP(w, expression) ((w)->failed ? NULL : keep(w, expression))
#define LIST(...) (PyObject *[]){__VA_ARGS__}
#define CALL(w, callable, ...) call(w, callable, LIST(__VA_ARGS__), sizeof(LIST(__VA_ARGS__)) / sizeof(PyObject *))

static PyObject *call(struct work *w, PyObject *callable, PyObject **arguments, size_t count) {
  return STEP(w, PyObject_Vectorcall(callable, arguments, count, NULL));
}

static PyObject *get(struct work *w, PyObject *object, PyObject *name) {
  return STEP(w, PyObject_GetAttr(object, name));
}

static int is_true(struct work *w, PyObject *object) {
  int truth = w->failed ? 0 : PyObject_IsTrue(object);
  return truth < 0 ? !(w->failed = 1) : truth;
}

// `dict.get`, with NULL for none. The reference is borrowed.
static PyObject *find(struct work *w, PyObject *dict, PyObject *key) {
  PyObject *found = w->failed ? NULL : PyDict_GetItemWithError(dict, key);
  if (!found && PyErr_Occurred()) w->failed = 1;
  return found;
}

// `mapping[key]`, as a new reference. For a subclass of `dict` that only adds `__missing__`, that alone would be slow.
static PyObject *item_of(struct work *w, PyObject *mapping, PyObject *key) {
  PyObject *found = find(w, mapping, key);
  return found || w->failed ? Py_XNewRef(found) : PyObject_GetItem(mapping, key);
}

// `getattr(object, name, NULL)`, as a new reference.
static PyObject *attribute_if_any(struct work *w, PyObject *object, PyObject *name) {
  PyObject *found = w->failed ? NULL : PyObject_GetAttr(object, name);
  if (!found && !w->failed && !(w->failed = !PyErr_ExceptionMatches(PyExc_AttributeError))) PyErr_Clear();
  return found;
}

static void put(struct work *w, PyObject *dict, PyObject *key, PyObject *value) {
  if (!w->failed) w->failed = PyDict_SetItem(dict, key, value) < 0;
}

static void update(struct work *w, PyObject *dict, PyObject *more) {
  if (!w->failed) w->failed = PyDict_Update(dict, more) < 0;
}

// The keywords that `run` would get, in a dictionary of their own. NULL if one stands twice, which Python must report.
static PyObject *keywords_of(struct work *w, struct call *c) {
  if (c->grid == given.absent) return STEP(w, PyDict_Copy(c->kwargs));
  PyObject *keywords = STEP(w, PyDict_New());
  put(w, keywords, names.grid, c->grid), put(w, keywords, names.warmup, Py_False), update(w, keywords, c->kwargs);
  return !w->failed && PyDict_GET_SIZE(keywords) == PyDict_GET_SIZE(c->kwargs) + 2 ? keywords : NULL;
}

// `original(kernel, *args, grid=grid, warmup=False, **kwargs)`, with no dictionary made on the way.
static PyObject *call_original(struct work *w, PyObject *original, struct call *c) {
  Py_ssize_t count = 0, named = 0, more = c->grid == given.absent ? 0 : 2, size = PyDict_GET_SIZE(c->kwargs) + more;
  if (more && (find(w, c->kwargs, names.grid) || find(w, c->kwargs, names.warmup))) // Python reports that.
    return CALL(w, given.elsewhere, get(w, c->kernel, names.run), c->kernel, c->args, c->kwargs, c->grid);
  PyObject *keywords = STEP(w, PyTuple_New(size)), *name, *value;
  PyObject **all = keywords ? PyMem_Malloc((1 + Py_SIZE(c->args) + size) * sizeof(PyObject *)) : NULL;
  if (!all) return keep(w, w->failed ? NULL : PyErr_NoMemory());
  all[count++] = c->kernel;
  for (Py_ssize_t i = 0; i < Py_SIZE(c->args); i++) all[count++] = ITEM(c->args, i);
  for (Py_ssize_t at = 0; named < size; named++) {
    if (named < more) name = named ? names.warmup : names.grid, value = named ? Py_False : c->grid;
    else PyDict_Next(c->kwargs, &at, &name, &value);
    PyTuple_SET_ITEM(keywords, named, Py_NewRef(name)), all[count + named] = value;
  }
  PyObject *result = keep(w, PyObject_Vectorcall(original, all, count, keywords));
  PyMem_Free(all);
  return result;
}

// Triton's own way. Without a reason it is no fall-back: Triton has to compile, tune, warm up or raise.
static PyObject *slowly(struct work *w, struct call *c, PyObject *reason) {
  if (w->failed) return NULL;
  if (reason != Py_None) {
    PyObject *said = attribute_if_any(w, c->kernel, names._knobs_said);
    int is_said = said && PyAnySet_Check(said) && PySet_Contains(said, reason) == 1;
    Py_XDECREF(said);
    if (!is_said) CALL(w, given.say, c->kernel, reason);
  }
  PyObject *method = PyList_GET_ITEM(given.methods, c->method), *result = call_original(w, get(w, method, names.original), c);
  if (!result) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    Py_XDECREF(PyObject_CallMethodOneArg(method, names.after_an_error, c->kernel));
    PyErr_Restore(type, error, traceback);
  }
  return result;
}

// What Python has worked out for a kernel and left on it, if that is of this type.
static PyObject *left_on(struct work *w, PyObject *kernel, PyObject *name, PyObject *type) {
  PyObject *found = attribute_if_any(w, kernel, name);
  return found && (PyObject *)Py_TYPE(keep(w, found)) == type ? found : NULL;
}

static int is_tensor(PyObject *value) {
  return (PyObject *)Py_TYPE(value) == given.tensor || (PyObject *)Py_TYPE(value) == given.parameter;
}

static int is_scalar(PyObject *value) {
  return PyLong_CheckExact(value) || value == Py_None || PyBool_Check(value) || PyFloat_CheckExact(value) ||
         PyUnicode_CheckExact(value);
}
