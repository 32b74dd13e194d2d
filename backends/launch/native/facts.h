// The facts about a call that decide its variant, as a tuple.
//
// Calls with the same facts get the same variant from Triton. The reverse need not hold: which variant that is, the
// short path learns from Triton's own launch, so a fact too many costs one more such launch and no compile. That is why
// `do_not_specialize` and annotations play no part here.
//
// A value's first fact says what sort it is and how many follow, so no two calls run together.

enum { ONE, INT32, INT64 = INT32 + 2, TENSOR = INT64 + 2 }; // plus 1 if divisible by 16

// Takes a new reference.
static void note(struct work *w, PyObject *fact) {
  if (!fact) w->failed = 1;
  else if (w->fact_count < MAX_FACTS) w->facts[w->fact_count++] = fact;
  else w->unknown = names.too_many, Py_DECREF(fact);
}

#define NOTE(w, expression) ((w)->failed ? (void)0 : note(w, expression))

static PyObject *noted(struct work *w) {
  PyObject *tuple = STEP(w, PyTuple_New(w->fact_count));
  for (int i = 0; tuple && i < w->fact_count; i++) PyTuple_SET_ITEM(tuple, i, Py_NewRef(w->facts[i]));
  return tuple;
}

static int are_noted(struct work *w, PyObject *facts) {
  int same = Py_SIZE(facts) == w->fact_count;
  for (int i = 0; same > 0 && i < w->fact_count; i++)
    if (w->facts[i] != ITEM(facts, i)) same = PyObject_RichCompareBool(w->facts[i], ITEM(facts, i), Py_EQ);
  return same < 0 ? !(w->failed = 1) : same;
}

static uint64_t address_of(struct work *w, PyObject *tensor) {
  PyObject *number = w->failed ? NULL : PyObject_CallMethodNoArgs(tensor, names.data_ptr);
  uint64_t address = number ? PyLong_AsUnsignedLongLongMask(number) : 0;
  if (!number || (address == (uint64_t)-1 && PyErr_Occurred())) w->failed = 1;
  Py_XDECREF(number);
  return address;
}

static int is_known_tuple(PyObject *value) {
  PyObject *type = (PyObject *)Py_TYPE(value);
  if (!PyTuple_Check(value)) return 0;
  return PyTuple_CheckExact(value) || type == given.size || PyObject_HasAttr(type, names._fields);
}

// A `constant` is compiled in, or is an option. Returns a tensor's address.
static uint64_t note_value(struct work *w, PyObject *value, int constant) {
  if (w->failed || w->unknown) return 0;
  PyObject *type = (PyObject *)Py_TYPE(value);
  int too_wide = 0;
  if (!constant && is_tensor(value)) {
    uint64_t address = address_of(w, value);
    NOTE(w, PyLong_FromLong(TENSOR + (address % 16 == 0)));
    NOTE(w, PyObject_GetAttr(value, names.dtype));
    return address;
  }
  if (!constant && PyLong_CheckExact(value)) {
    long long n = PyLong_AsLongLongAndOverflow(value, &too_wide);
    if (!too_wide) return NOTE(w, PyLong_FromLong(n == 1 ? ONE : (n == (int32_t)n ? INT32 : INT64) + (n % 16 == 0))), 0;
  }
  if (is_scalar(value) && !too_wide) {
    NOTE(w, Py_NewRef(type));
    if (constant && PyFloat_CheckExact(value)) { // its bits: -0.0 equals 0.0, and a NaN nothing
      union { double real; long long bits; } number = {PyFloat_AS_DOUBLE(value)};
      NOTE(w, PyLong_FromLongLong(number.bits));
    } else if (constant || PyUnicode_CheckExact(value)) NOTE(w, Py_NewRef(value));
    else NOTE(w, Py_NewRef(Py_None));
  } else if (is_known_tuple(value)) {
    NOTE(w, Py_NewRef(type));
    NOTE(w, PyLong_FromSsize_t(PyTuple_GET_SIZE(value)));
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(value); i++) note_value(w, ITEM(value, i), constant);
  } else {
    PyObject *make = item_of(w, constant ? given.constant_facts : given.argument_facts, type), *fact = make;
    if (make && make != Py_None) fact = PyObject_CallOneArg(make, value), Py_DECREF(make);
    if (fact == Py_None) w->unknown = type;
    note(w, fact);
  }
  return 0;
}

// What a backend with `rules` of its own says of a value that has been noted. See `OwnRules` in function.py.
static void note_answers(struct work *w, PyObject *backend, PyObject *rules, PyObject *value) {
  int has_memory = is_tensor(value) || (!is_scalar(value) && PyObject_HasAttr(value, names.data_ptr));
  PyObject *rule = has_memory ? ITEM(rules, 0) : PyLong_CheckExact(value) ? ITEM(rules, 1) : Py_None;
  if (rule != Py_None) NOTE(w, PyObject_Vectorcall(rule, LIST(backend, value), 2, NULL));
  for (Py_ssize_t i = 0; PyTuple_Check(value) && i < Py_SIZE(value); i++) note_answers(w, backend, rules, ITEM(value, i));
}
