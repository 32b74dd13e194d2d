// Asks a pointer argument which memory is its own. This is part of every checked launch, which is why it is in C.
//
// Each `measure_` function returns 1 if the object answered. If not it returns 0, perhaps with a Python error set.
#pragma once
#include <Python.h>

#include "bounds.h"

#define MAX_RANK 64

static PyObject *is_contiguous_name, *nbytes_name, *shape_name, *stride_name, *element_size_name;
static PyObject *untyped_storage_name, *data_ptr_name;

static int set_up_measuring(void) {
  is_contiguous_name = PyUnicode_InternFromString("is_contiguous"), nbytes_name = PyUnicode_InternFromString("nbytes");
  shape_name = PyUnicode_InternFromString("shape"), stride_name = PyUnicode_InternFromString("stride");
  element_size_name = PyUnicode_InternFromString("element_size");
  untyped_storage_name = PyUnicode_InternFromString("untyped_storage");
  data_ptr_name = PyUnicode_InternFromString("data_ptr");
  return PyErr_Occurred() ? -1 : 0;
}

// Clears an error that only says that an object is of the wrong sort. Returns 0 if another remains, such as Ctrl-C's.
static int drop_mismatch(void) {
  if (PyErr_ExceptionMatches(PyExc_AttributeError) || PyErr_ExceptionMatches(PyExc_TypeError) ||
      PyErr_ExceptionMatches(PyExc_ValueError) || PyErr_ExceptionMatches(PyExc_OverflowError))
    PyErr_Clear();
  return !PyErr_Occurred();
}

// Returns the size that `number` holds, or else -1. Releases `number`, which may be NULL.
static i64 as_size(PyObject *number) {
  i64 size = number ? PyLong_AsLongLong(number) : -1;
  Py_XDECREF(number);
  return size;
}

// Reads a sequence of integers and returns its length, or else -1. Releases `sequence`, which may be NULL.
static i64 as_integers(PyObject *sequence, i64 integers[MAX_RANK]) {
  PyObject *tuple = sequence && !PyTuple_Check(sequence) ? PySequence_Tuple(sequence) : Py_XNewRef(sequence);
  i64 count = tuple && PyTuple_GET_SIZE(tuple) <= MAX_RANK ? PyTuple_GET_SIZE(tuple) : -1;
  for (i64 i = 0; i < count; i++) {
    integers[i] = PyLong_AsLongLong(PyTuple_GET_ITEM(tuple, i));
    if (integers[i] == -1 && PyErr_Occurred()) count = -1;
  }
  Py_XDECREF(tuple);
  Py_XDECREF(sequence);
  return count;
}

// Measures all of the storage of one of torch's tensors, whichever part of it the tensor views.
static int measure_storage(PyObject *object, struct tensor *tensor) {
  PyObject *storage = PyObject_CallMethodNoArgs(object, untyped_storage_name);
  i64 start = storage ? as_size(PyObject_CallMethodNoArgs(storage, data_ptr_name)) : -1;
  i64 size = start >= 0 ? as_size(PyObject_CallMethodNoArgs(storage, nbytes_name)) : -1;
  Py_XDECREF(storage);
  if (size < 0) return 0;
  set_contiguous(tensor, size);
  tensor->start = start;
  return 1;
}

// Measures a contiguous tensor of torch's. Most are, and this is the quickest way.
static int measure_contiguous(PyObject *object, struct tensor *tensor) {
  PyObject *is_contiguous = PyObject_CallMethodNoArgs(object, is_contiguous_name);
  i64 size = is_contiguous == Py_True ? as_size(PyObject_GetAttr(object, nbytes_name)) : -1;
  Py_XDECREF(is_contiguous);
  if (size >= 0) set_contiguous(tensor, size);
  return size >= 0;
}

// Measures torch's other tensors, and what imitates them, such as `triton.reinterpret`.
static int measure_strided(PyObject *object, struct tensor *tensor) {
  i64 shape[MAX_RANK], strides[MAX_RANK];
  i64 rank = as_integers(PyObject_GetAttr(object, shape_name), shape);
  if (rank < 0 || as_integers(PyObject_CallMethodNoArgs(object, stride_name), strides) != rank) return 0;
  i64 size = as_size(PyObject_CallMethodNoArgs(object, element_size_name));
  if (size <= 0) return 0;
  for (i64 i = 0; i < rank; i++) strides[i] *= size;
  set_strided(tensor, size, rank, shape, strides);
  return 1;
}

// Measures an array of numpy, ctypes or `array`. A buffer counts only if it is the memory that the kernel gets.
static int measure_buffer(PyObject *object, struct tensor *tensor) {
  Py_buffer buffer;
  if (!PyObject_CheckBuffer(object) || PyObject_GetBuffer(object, &buffer, PyBUF_STRIDES)) return 0;
  int is_same = (u64)buffer.buf == tensor->pointer;
  if (is_same && buffer.strides)
    set_strided(tensor, buffer.itemsize, buffer.ndim, (const i64 *)buffer.shape, (const i64 *)buffer.strides);
  else if (is_same) set_contiguous(tensor, buffer.len);
  PyBuffer_Release(&buffer);
  return is_same;
}

// Fills in `tensor`, whose `pointer` is set. Returns -1 for an error that must reach the caller.
static int measure(PyObject *object, struct tensor *tensor, int whole_storage) {
  static int (*const ways[])(PyObject *, struct tensor *) = {measure_storage, measure_contiguous, measure_strided,
                                                             measure_buffer};
  if (!tensor->pointer) { // A tensor whose storage was freed keeps its shape.
    set_contiguous(tensor, 0);
    return 0;
  }
  for (size_t i = whole_storage ? 0 : 1; i < sizeof ways / sizeof *ways; i++) {
    if (ways[i](object, tensor)) return 0;
    // This is how an object declines that has the method, as a nested tensor does when asked for its shape.
    if (PyErr_ExceptionMatches(PyExc_RuntimeError) || PyErr_ExceptionMatches(PyExc_BufferError)) PyErr_Clear();
    if (!drop_mismatch()) return -1;
  }
  set_unknown(tensor);
  return 0;
}
