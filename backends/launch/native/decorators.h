// The short path through `@triton.autotune` and `@triton.heuristics`. Each ends in the method beneath.

enum { ARG_NAMES, NAME_PLACES, CACHE }; // `Names` in decorators.py

static PyObject *descend(PyObject *kernel, PyObject *args, PyObject *kwargs, PyObject *grid);

// `known` is what was left on the kernel, or NULL.
static PyObject *names_of(struct work *w, PyObject *kernel, PyObject *known) {
  PyObject *now = get(w, kernel, names.arg_names);
  int same = known && is_true(w, STEP(w, PyObject_RichCompare(ITEM(known, ARG_NAMES), now, Py_EQ)));
  return same ? known : CALL(w, given.names_for, kernel);
}

// The key of an autotuner's `cache`: the values that `keys` names, then the dtypes in the order of the call.
static void note_tuning_key(struct work *w, PyObject *keys, PyObject *places, struct call *c) {
  PyObject *args = c->args, *kwargs = c->kwargs, *name, *value;
  Py_ssize_t positional = Py_MIN(PyTuple_GET_SIZE(args), PyDict_GET_SIZE(places)), at = 0;
  struct arguments arguments = {places, &ITEM(args, 0), kwargs, positional};
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(keys); i++)
    if (find(w, places, name = ITEM(keys, i)) && (value = argument(w, &arguments, name))) NOTE(w, Py_NewRef(value));
  for (Py_ssize_t i = 0; i < positional || PyDict_Next(kwargs, &at, &name, &value); i++) {
    if (i < positional) value = ITEM(args, i);
    if (is_scalar(value) || (i >= positional && !find(w, places, name))) continue;
    PyObject *dtype = attribute_if_any(w, value, names.dtype);
    if (dtype) NOTE(w, is_tensor(value) ? item_of(w, given.dtype_texts, dtype) : PyObject_Str(dtype));
    Py_XDECREF(dtype);
  }
}

// Adds `config.all_kwargs()`, which takes three times as long in Python. Gives 0 if one is there already.
static int add_config(struct work *w, PyObject *keywords, PyObject *config) {
  PyObject *method = get(w, config, names.all_kwargs);
  int usual = method && PyMethod_Check(method) && PyMethod_GET_FUNCTION(method) == given.all_kwargs;
  PyObject *chosen = usual ? get(w, config, names.kwargs) : call(w, method, NULL, 0);
  if (w->failed || !PyDict_Check(chosen)) return 0;
  Py_ssize_t expected = PyDict_GET_SIZE(keywords) + PyDict_GET_SIZE(chosen);
  update(w, keywords, chosen);
  for (Py_ssize_t i = 0; usual && i < PyTuple_GET_SIZE(given.config_options); i++) {
    PyObject *name = ITEM(given.config_options, i), *value = get(w, config, name);
    if (value != Py_None) expected += !find(w, chosen, name), put(w, keywords, name, value);
  }
  return PyDict_GET_SIZE(keywords) == expected;
}

// `picks[key] if key in picks else NULL`. An item of our own kind of `cache` needs none of its Python.
static PyObject *pick_for(struct work *w, PyObject *picks, PyObject *key) {
  if (w->failed) return NULL;
  PyObject *item = (PyObject *)Py_TYPE(picks) == given.picks ? find(w, picks, key) : NULL;
  if (item) return keep(w, Py_NewRef(item));
  int there = w->failed ? 0 : PySequence_Contains(picks, key);
  if (there < 0) w->failed = 1;
  return there ? STEP(w, PyObject_GetItem(picks, key)) : NULL;
}

// The candidate's `pre_hook` gets all the arguments by name. It may change the candidate, so that is read again.
static PyObject *call_pre_hook(struct work *w, struct call *c, PyObject *known, PyObject *config, PyObject *keywords) {
  PyObject *hook = get(w, config, names.pre_hook);
  if (w->failed || hook == Py_None) return keywords;
  struct arguments arguments = {ITEM(known, NAME_PLACES), &ITEM(c->args, 0), keywords, Py_SIZE(c->args)};
  CALL(w, hook, by_name(w, &arguments, NULL));
  if (!add_config(w, keywords = keywords_of(w, c), config) && !w->failed)
    w->failed = !PyErr_Format(PyExc_TypeError, "%R got multiple values for a keyword argument", c->kernel);
  return keywords;
}

// Launches the candidate. Meanwhile `tuner.nargs` gives this thread's arguments: see `_arguments` in the bridge.
static PyObject *with_config(struct work *w, struct call *c, PyObject *known, PyObject *config, PyObject *keywords) {
  PyObject *launching = left_on(w, c->kernel, names._knobs_nargs, (PyObject *)&PyDict_Type);
  if (!launching) return slowly(w, c, Py_None);
  PyObject *thread = STEP(w, PyLong_FromUnsignedLong(PyThread_get_thread_ident()));
  if (!w->failed) w->failed = PyObject_SetAttr(c->kernel, names.best_config, config) < 0;
  put(w, launching, thread, c->args);
  if (w->failed) return NULL;
  keywords = call_pre_hook(w, c, known, config, keywords);
  PyObject *beneath = get(w, c->kernel, names.fn);
  PyObject *result = STEP(w, descend(beneath, c->args, keywords, given.absent)), *type, *error, *traceback;
  PyErr_Fetch(&type, &error, &traceback);
  PyDict_DelItem(launching, thread); // A launch within this one may have done so already.
  PyErr_Restore(type, error, traceback);
  return result;
}

// The pick is read from the tuner's `cache` at each launch. A miss is Triton's, and so is a tuner's first launch.
static PyObject *through_autotuner(struct work *w, struct call *c) {
  PyObject *known = left_on(w, c->kernel, names._knobs_names, given.names_type), *config;
  if (!known) return names_of(w, c->kernel, NULL), slowly(w, c, Py_None);
  PyObject *keywords = keywords_of(w, c), *configs = get(w, c->kernel, names.configs);
  if (!keywords) return slowly(w, c, Py_None);
  Py_ssize_t count = configs ? PyObject_Size(configs) : -1;
  if (count < 0) return w->failed = 1, NULL;
  known = names_of(w, c->kernel, known);
  if (count > 1) {
    PyObject *listed = get(w, c->kernel, names.keys), *keys = STEP(w, PySequence_Tuple(listed));
    if (w->failed) return NULL;
    note_tuning_key(w, keys, ITEM(known, NAME_PLACES), c);
    if (w->unknown) return slowly(w, c, w->unknown);
    PyObject *key = noted(w);
    PyObject *picks = recall(w, given.tuners_cache, ITEM(known, CACHE), c->kernel);
    if (!(config = pick_for(w, picks, key))) return slowly(w, c, Py_None);
  } else config = STEP(w, PySequence_GetItem(configs, 0));
  return add_config(w, keywords, config) ? with_config(w, c, known, config, keywords) : slowly(w, c, Py_None);
}

// Each function runs at each launch, and gets a dictionary of its own.
static PyObject *through_heuristics(struct work *w, struct call *c) {
  PyObject *known = names_of(w, c->kernel, left_on(w, c->kernel, names._knobs_names, given.names_type));
  PyObject *rules = get(w, c->kernel, names.values), *name, *rule;
  PyObject *keywords = c->grid == given.absent ? c->kwargs : keywords_of(w, c);
  if (w->failed) return NULL;
  if (!PyDict_CheckExact(rules)) return slowly(w, c, names.values);
  if (!keywords) return slowly(w, c, Py_None);
  struct arguments arguments = {ITEM(known, NAME_PLACES), &ITEM(c->args, 0), keywords, Py_SIZE(c->args)};
  int kept = w->kept_count;
  for (Py_ssize_t at = 0; !w->failed && PyDict_Next(rules, &at, &name, &rule); keep_only(w, kept)) {
    keep(w, Py_NewRef(name)), keep(w, Py_NewRef(rule));
    PyObject *named = by_name(w, &arguments, keys_read_by(w, rule));
    put(w, keywords, name, CALL(w, rule, named));
  }
  PyObject *beneath = get(w, c->kernel, names.fn);
  return STEP(w, descend(beneath, c->args, keywords, given.absent));
}
