// Work that a launch can leave undone. memos.py and lookups.py say when.

enum { REMEMBERED, OF_KERNEL, OF_CLASS, FIRST_PLACE }; // what `renew` leaves in a memo

static int stands(struct work *w, PyObject *memory, PyObject *kernel) {
  if (ITEM(memory, OF_KERNEL) != kernel || ITEM(memory, OF_CLASS) != (PyObject *)Py_TYPE(kernel)) return 0;
  for (Py_ssize_t i = FIRST_PLACE; i < Py_SIZE(memory); i++) {
    PyObject *place = ITEM(memory, i), *where = ITEM(place, 0), *key = ITEM(place, 1);
    PyObject *now = PyType_Check(where) ? _PyType_Lookup((PyTypeObject *)where, key) : find(w, where, key);
    if ((now ? now : given.absent) != ITEM(place, 2)) return 0;
  }
  return 1;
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
