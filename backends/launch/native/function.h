// The short path through a `@triton.jit` function: bind the call, find its variant, launch. At each launch it
// goes by all that Triton's `run` reads, and leaves whatever is unusual to Python.

enum { PARAMS, REFUSAL, PLACES, ROLES, DEFAULTS, VARIANTS, LATEST, SURROUNDINGS }; // `Plan` in function.py
enum { RUNTIME, KNOB_OPTIONS, DRIVER, TABLES }; // what `surroundings` reads
enum { FACTS, KEY, LAUNCHER, METADATA, PYTHON, CALLEE, BEFORE, AFTER, NESTS, GUARDS }; // `Variant` in launcher.py

// An empty tensor, or a view of a storage that was freed, has an address below this.
#define LOWEST_ADDRESS (1ull << 32)

struct launch {
  PyObject *plan, *grid, *device, *stream;
  PyObject *runtime; // `triton.knobs.runtime` if a launch hook is set, else NULL
  PyObject **bound, **values; // each parameter's value; the same, as a grid's function has left them
  uint64_t *addresses; // of the tensors, or NULL if they may have moved since
  Py_ssize_t count;
  const char *roles; // for each parameter: c(onstant), p(ointer, if it gets a tensor) or v(alue); NULL if not known
};

static PyObject *plan_of(struct work *w, PyObject *kernel) {
  PyObject *plan = left_on(w, kernel, names._knobs_plan, given.plan_type);
  return plan && ITEM(plan, PARAMS) == get(w, kernel, names.params) ? plan : CALL(w, given.plan_for, kernel);
}

// Finds each parameter's value, and notes the options. Gives 0 for a warm-up, or a call that Triton will refuse.
static int bind(struct work *w, struct call *c, struct launch *l) {
  Py_ssize_t positional = PyTuple_GET_SIZE(c->args);
  PyObject *name, *value, *warmup = c->grid == given.absent ? NULL : Py_False;
  if (positional > l->count) return 0;
  for (Py_ssize_t i = 0; i < l->count; i++) l->values[i] = ITEM(i < positional ? c->args : ITEM(l->plan, DEFAULTS), i);
  for (Py_ssize_t at = 0; PyDict_Next(c->kwargs, &at, &name, &value);) {
    PyObject *place = find(w, ITEM(l->plan, PLACES), name);
    if (place) {
      Py_ssize_t i = PyLong_AsSsize_t(place);
      if (i < positional) return 0;
      l->values[i] = value;
    } else if (name == names.grid || name == names.warmup) { // Spelt in a program, a keyword is interned.
      if (c->grid != given.absent) return 0;
      *(name == names.grid ? &l->grid : &warmup) = value;
    } else {
      NOTE(w, Py_NewRef(name));
      note_value(w, value, 1);
    }
  }
  for (Py_ssize_t i = positional; i < l->count; i++)
    if (l->values[i] == given.absent) return 0;
  return warmup == Py_False && l->grid != given.absent && l->grid != Py_None;
}

static int is_heard(struct work *w, PyObject *runtime, PyObject *name) {
  PyObject *hook = get(w, runtime, name);
  return hook && hook != Py_None && ((PyObject *)Py_TYPE(hook) != given.chain || is_true(w, get(w, hook, names.calls)));
}

static void find_stream(struct work *w, struct launch *l, PyObject *active) {
  PyObject *ask = get(w, active, names.get_current_device);
  l->device = call(w, ask == given.torchs_device ? given.quick_device : ask, NULL, 0);
  l->stream = STEP(w, PyObject_CallMethodOneArg(active, names.get_current_stream, l->device));
}

static PyObject *tuple_of(struct work *w, PyObject **values, Py_ssize_t count) {
  PyObject *tuple = STEP(w, PyTuple_New(count));
  for (Py_ssize_t i = 0; tuple && i < count; i++) PyTuple_SET_ITEM(tuple, i, Py_NewRef(values[i]));
  return tuple;
}

// A grid's function may change its dictionary, and Triton launches with what it leaves.
static void ask_for_grid(struct work *w, struct launch *l) {
  PyObject *keys = keys_read_by(w, l->grid);
  PyObject *named = by_name(w, &(struct arguments){ITEM(l->plan, PLACES), l->values, NULL, l->count}, keys);
  l->grid = CALL(w, l->grid, named), l->addresses = NULL;
  PyObject *left = keys ? NULL : STEP(w, PyDict_Values(named));
  if (left && Py_SIZE(left) != l->count) l->roles = NULL;
  if (left) l->values = PySequence_Fast_ITEMS(left), l->count = Py_SIZE(left);
}

static void find_extents(struct work *w, PyObject *grid, PyObject **extents) {
  Py_ssize_t size = w->failed ? 0 : PyObject_Size(grid);
  if (size < 0) w->failed = 1;
  for (int axis = 0; axis < 3; axis++) {
    if (axis < size && PyTuple_CheckExact(grid)) extents[axis] = ITEM(grid, axis);
    else if (axis && axis >= size) extents[axis] = STEP(w, PyLong_FromLong(1));
    else {
      PyObject *place = STEP(w, PyLong_FromLong(axis));
      extents[axis] = STEP(w, PyObject_GetItem(grid, place));
    }
  }
}

// For a tensor, Triton's C launcher reads the address again and asks the driver whether the device can reach it, which
// takes 0.2 us. Its own memory it can, so that goes in as a number. Any other tensor is left for the launcher to judge.
static void pass_addresses(struct work *w, struct launch *l, PyObject *arguments) {
  for (Py_ssize_t i = 0; !w->failed && l->roles && i < l->count; i++) {
    PyObject *tensor = ITEM(arguments, i), *device, *number;
    if (l->roles[i] != 'p' || !is_tensor(tensor) || tensor != l->bound[i]) continue;
    uint64_t address = l->addresses ? l->addresses[i] : address_of(w, tensor);
    if (address < LOWEST_ADDRESS || w->failed) continue;
    if (!(device = PyObject_CallMethodNoArgs(tensor, names.get_device))) w->failed = 1;
    else if (device == l->device) { // Small integers are shared.
      if (!(number = PyLong_FromUnsignedLongLong(address))) w->failed = 1;
      else PyTuple_SET_ITEM(arguments, i, number), Py_DECREF(tensor);
    }
    Py_XDECREF(device);
  }
}

// With a launch hook, the kernel's own launcher gets the hooks and what they are to be told.
static void call_with_hooks(struct work *w, struct launch *l, PyObject *compiled, PyObject **middle) {
  PyObject *all[9 + l->count], **own = all + 9;
  memcpy(own, l->values, l->count * sizeof(PyObject *));
  own[-2] = l->grid, own[-1] = l->stream;
  PyObject *told = call(w, get(w, compiled, names.launch_metadata), own - 2, 2 + l->count);
  memcpy(all, middle, 5 * sizeof(PyObject *));
  all[5] = get(w, compiled, names.packed_metadata), all[6] = told;
  all[7] = get(w, l->runtime, names.launch_enter_hook), all[8] = get(w, l->runtime, names.launch_exit_hook);
  call(w, get(w, compiled, names.run), all, 9 + l->count);
}

static void call_launcher(struct work *w, struct launch *l, PyObject *variant, PyObject *compiled, PyObject *function) {
  PyObject *before = ITEM(variant, BEFORE), *after = ITEM(variant, AFTER), *middle[5] = {[3] = l->stream, function};
  if (PyCallable_Check(l->grid)) ask_for_grid(w, l);
  find_extents(w, l->grid, middle);
  if (l->runtime) return call_with_hooks(w, l, compiled, middle);
  PyObject *arguments = tuple_of(w, l->values, l->count);
  if (ITEM(variant, PYTHON) != Py_None) pass_addresses(w, l, arguments);
  if (w->failed) return;
  PyObject *all[Py_SIZE(before) + 5 + Py_SIZE(after) + l->count + 1], **next = all;
  for (Py_ssize_t i = 0; i < Py_SIZE(before); i++) *next++ = ITEM(before, i);
  for (Py_ssize_t i = 0; i < 5; i++) *next++ = middle[i];
  for (Py_ssize_t i = 0; i < Py_SIZE(after); i++) *next++ = ITEM(after, i);
  if (ITEM(variant, NESTS) == Py_True) *next++ = arguments;
  else for (Py_ssize_t i = 0; i < l->count; i++) *next++ = ITEM(arguments, i);
  call(w, ITEM(variant, CALLEE), all, next - all);
}

// The variant for the facts that are noted. Most often it is the latest, and they need be neither packed nor hashed.
static PyObject *variant_for(struct work *w, PyObject *plan) {
  PyObject *latest = ITEM(plan, LATEST), *variant = STEP(w, Py_NewRef(PyList_GET_ITEM(latest, 0)));
  if (w->failed || (variant != Py_None && are_noted(w, ITEM(variant, FACTS)))) return variant;
  if (!(variant = find(w, ITEM(plan, VARIANTS), noted(w)))) return NULL;
  PyList_SetItem(latest, 0, Py_NewRef(keep(w, Py_NewRef(variant))));
  return variant;
}

// The kernel that Triton keeps under the variant's key, if what it read and how it is launched are as they were.
static PyObject *kernel_of(struct work *w, PyObject *kernels, PyObject *variant) {
  PyObject *compiled = variant && PyDict_Check(kernels) ? find(w, kernels, ITEM(variant, KEY)) : NULL;
  if (!compiled || (PyObject *)Py_TYPE(compiled) != given.compiled_kernel) return NULL;
  keep(w, Py_NewRef(compiled));
  PyObject *launcher = ITEM(variant, LAUNCHER), *python = ITEM(variant, PYTHON);
  if (get(w, compiled, names.run) != launcher) return NULL;
  if (get(w, compiled, names.packed_metadata) != ITEM(variant, METADATA)) return NULL;
  if (!guards_hold(w, ITEM(variant, GUARDS))) return NULL;
  if (python == Py_None) return compiled;
  if (get(w, (PyObject *)Py_TYPE(launcher), names.__call__) != python) return NULL;
  return get(w, launcher, names.launch) == ITEM(variant, CALLEE) ? compiled : NULL;
}

static PyObject *through_function(struct work *w, struct call *c) {
  struct launch launch, *l = &launch;
  if (!(l->plan = plan_of(w, c->kernel))) return NULL;
  if (ITEM(l->plan, REFUSAL) != Py_None) return slowly(w, c, ITEM(l->plan, REFUSAL));
  if (is_true(w, get(w, c->kernel, names.pre_run_hooks))) return slowly(w, c, names.pre_run_hooks);
  l->roles = PyBytes_AS_STRING(ITEM(l->plan, ROLES)), l->count = PyBytes_GET_SIZE(ITEM(l->plan, ROLES));
  PyObject *values[l->count + 1];
  uint64_t addresses[l->count + 1];
  l->bound = l->values = values, l->addresses = addresses, l->grid = c->grid;
  if (!bind(w, c, l)) return slowly(w, c, Py_None);

  PyObject *around = recall(w, given.surroundings, ITEM(l->plan, SURROUNDINGS), c->kernel);
  if (w->failed) return NULL;
  PyObject *runtime = ITEM(around, RUNTIME);
  if (given.inspects == Py_True && get(w, runtime, names.add_stages_inspection_hook) != Py_None)
    return slowly(w, c, names.hook);
  int has_hook = is_heard(w, runtime, names.launch_enter_hook) || is_heard(w, runtime, names.launch_exit_hook);
  l->runtime = has_hook ? runtime : NULL;
  for (Py_ssize_t i = 0; i < l->count; i++) addresses[i] = note_value(w, values[i], l->roles[i] == 'c');
  if (w->unknown) return slowly(w, c, w->unknown);
  note_value(w, get(w, c->kernel, names.debug), 1);
  note_value(w, ITEM(around, KNOB_OPTIONS), 1);

  // The table is that for this device and these knobs: (kernels, ..., backend, binder).
  find_stream(w, l, ITEM(around, DRIVER));
  PyObject *table = STEP(w, PyObject_GetItem(ITEM(around, TABLES), l->device));
  if (w->failed || !PyTuple_Check(table) || Py_SIZE(table) < 4) return slowly(w, c, Py_None);
  PyObject *backend = ITEM(table, Py_SIZE(table) - 2);
  PyObject *rules = STEP(w, item_of(w, given.own_rules, (PyObject *)Py_TYPE(backend)));
  for (Py_ssize_t i = 0; rules && rules != Py_None && i < l->count; i++)
    if (l->roles[i] != 'c') note_answers(w, backend, rules, values[i]);
  NOTE(w, PyLong_FromVoidPtr(ITEM(table, 0)));
  if (w->unknown) return slowly(w, c, w->unknown);

  PyObject *variant = variant_for(w, l->plan);
  PyObject *compiled = kernel_of(w, ITEM(table, 0), variant);
  PyObject *function = compiled ? get(w, compiled, names.function) : Py_None;
  if (function == Py_None) {
    PyObject *facts = noted(w), *launched = slowly(w, c, Py_None);
    CALL(w, given.learn, c->kernel, launched, l->plan, facts, table);
    return launched;
  }
  PyObject *used = get(w, c->kernel, names.used_global_vals);
  if (is_true(w, used) && is_true(w, CALL(w, given.changed, used))) return slowly(w, c, Py_None);
  call_launcher(w, l, variant, compiled, function);
  return compiled;
}
