// Work that a launch can leave undone. memos.py and lookups.py say when.

enum { HOLDER, HOLDERS_KEY, SEEN, HOLDS }; // `Guard.for_c` in kernels/guards.py
enum { REMEMBERED, OF_KERNEL, OF_CLASS, INPUTS }; // what `renew` leaves in a memo

// Whether each of these guards holds. Python is asked only about a value that is not the very object which was seen.
static int guards_hold(struct work *w, PyObject *guards) {
  for (Py_ssize_t i = 0; !w->failed && i < Py_SIZE(guards); i++) {
    PyObject *guard = ITEM(guards, i), *holder = ITEM(guard, HOLDER), *key = ITEM(guard, HOLDERS_KEY), *now;
    if (PyDict_CheckExact(holder)) now = find(w, holder, key);
    else if (PyType_Check(holder)) now = _PyType_Lookup((PyTypeObject *)holder, key);
    else if ((now = PyObject_GetAttr(holder, key))) Py_DECREF(now); // Only its address is needed.
    else if (PyErr_ExceptionMatches(PyExc_Exception)) PyErr_Clear();
    else w->failed = 1;
    if ((now ? now : given.absent) == ITEM(guard, SEEN)) continue;
    int kept = w->kept_count, holds = ITEM(guard, HOLDS) != Py_None && is_true(w, call(w, ITEM(guard, HOLDS), NULL, 0));
    keep_only(w, kept);
    if (!holds) return 0;
  }
  return !w->failed;
}

static int stands(struct work *w, PyObject *memory, PyObject *kernel) {
  int is_its_own = ITEM(memory, OF_KERNEL) == kernel && ITEM(memory, OF_CLASS) == (PyObject *)Py_TYPE(kernel);
  return is_its_own && guards_hold(w, ITEM(memory, INPUTS));
}

// `source.read(kernel)`, from the memo if that stands.
static PyObject *recall(struct work *w, PyObject *source, PyObject *memo, PyObject *kernel) {
  PyObject *local, *memory = STEP(w, Py_NewRef(PyList_GET_ITEM(memo, 0)));
  if (w->failed || PyContextVar_Get(given.local_writes, Py_None, &local) < 0) return w->failed = 1, NULL;
  if (keep(w, local) == Py_None) {
    if (memory == Py_None || !stands(w, memory, kernel)) return CALL(w, given.renew, source, memo, kernel);
    if (ITEM(memory, REMEMBERED) != given.absent) return ITEM(memory, REMEMBERED);
  }
  return CALL(w, ITEM(source, 0), kernel);
}

// The only keys that a function reads from the dictionary which it gets, or NULL if it may do more with that.
static PyObject *keys_read_by(struct work *w, PyObject *function) {
  if (w->failed || !PyFunction_Check(function)) return NULL;
  PyObject *code = STEP(w, Py_NewRef(PyFunction_GET_CODE(function)));
  PyObject *entry = find(w, given.lookups, STEP(w, PyLong_FromVoidPtr(code)));
  entry = entry ? keep(w, Py_NewRef(entry)) : CALL(w, given.study, code);
  return entry && ITEM(entry, 0) != Py_None ? ITEM(entry, 0) : NULL;
}

// The arguments by name: `places` numbers the names, `values` are the first `count`, and `keywords` may be NULL.
struct arguments {
  PyObject *places, **values, *keywords;
  Py_ssize_t count;
};

// One of them, borrowed, or NULL.
static PyObject *argument(struct work *w, struct arguments *a, PyObject *name) {
  PyObject *value = a->keywords ? find(w, a->keywords, name) : NULL, *place = value ? NULL : find(w, a->places, name);
  return place && PyLong_AsSsize_t(place) < a->count ? a->values[PyLong_AsSsize_t(place)] : value;
}

// A new dictionary with those that `keys` names, or with all for NULL.
static PyObject *by_name(struct work *w, struct arguments *a, PyObject *keys) {
  PyObject *named = STEP(w, PyDict_New()), *name;
  for (Py_ssize_t i = 0, at = 0; !keys && i < a->count && PyDict_Next(a->places, &at, &name, NULL); i++)
    put(w, named, name, a->values[i]);
  if (!keys && a->keywords) update(w, named, a->keywords);
  for (Py_ssize_t i = 0; keys && i < Py_SIZE(keys); i++) {
    PyObject *value = argument(w, a, ITEM(keys, i));
    if (value) put(w, named, ITEM(keys, i), value);
  }
  return named;
}
