// Says which memory belongs to a kernel's arguments, and whether an access stays in it. Nothing here touches Python.
#pragma once
#include <stddef.h>

#include "abi.h"

#define MAX_AXES 6

struct axis {
  u64 count, stride; // the stride is in bytes
};

// The memory of one argument: pieces without gaps, repeated along `axes`. A contiguous or transposed tensor is one
// piece, and some columns of a matrix are a piece in each row.
struct tensor {
  enum { NO_POINTER, MEASURED, UNKNOWN_SIZE } state;
  i32 position; // among the parameters that the user wrote
  u64 pointer;  // what the kernel got; it may be above `start`, as with a negative stride
  u64 start, span, piece;
  i32 rank;
  struct axis axes[MAX_AXES]; // by rising stride
};

struct bounds {
  struct tensor *tensors; // one for each argument
  i64 count;
};

// Describes a tensor as `size` bytes without gaps.
static void set_contiguous(struct tensor *tensor, u64 size) {
  tensor->state = MEASURED, tensor->start = tensor->pointer, tensor->rank = 0;
  tensor->span = tensor->piece = size;
}

// Describes a tensor of unknown size. A pointer that is derived from it may go anywhere.
static void set_unknown(struct tensor *tensor) {
  tensor->state = UNKNOWN_SIZE, tensor->start = 0, tensor->rank = 0;
  tensor->span = tensor->piece = UINT64_MAX;
}

// Adds an axis, along which all of the tensor so far repeats.
// Where the repeats interleave, the gaps between them count as its own.
static void add_axis(struct tensor *tensor, struct axis axis) {
  struct axis *last = tensor->rank ? &tensor->axes[tensor->rank - 1] : NULL;
  u64 span = tensor->span + (axis.count - 1) * axis.stride;
  if (last && axis.stride == last->count * last->stride) last->count *= axis.count;
  else if (!last && axis.stride <= tensor->span) tensor->piece = span;
  else if (axis.stride < tensor->span || tensor->rank == MAX_AXES) tensor->rank = 0, tensor->piece = span;
  else tensor->axes[tensor->rank++] = axis;
  tensor->span = span;
}

// Describes a tensor by its shape and its strides, which are in bytes.
static void set_strided(struct tensor *tensor, u64 element_size, i64 rank, const i64 *shape, const i64 *strides) {
  set_contiguous(tensor, element_size);
  struct axis sorted[rank + 1];
  i64 count = 0;
  for (i64 i = 0; i < rank; i++) {
    if (!shape[i]) return set_contiguous(tensor, 0);
    if (shape[i] == 1 || !strides[i]) continue;
    if (strides[i] < 0) tensor->start += (shape[i] - 1) * strides[i];
    struct axis axis = {shape[i], strides[i] < 0 ? -strides[i] : strides[i]};
    i64 at = count++;
    for (; at && sorted[at - 1].stride > axis.stride; at--) sorted[at] = sorted[at - 1];
    sorted[at] = axis;
  }
  for (i64 i = 0; i < count; i++) add_axis(tensor, sorted[i]);
}

// Returns the part of a tensor that a kernel can check by itself.
static struct range range_of(const struct tensor *tensor) {
  if (tensor->state == NO_POINTER) return (struct range){0};
  struct axis axis = tensor->rank ? tensor->axes[0] : (struct axis){1, tensor->piece};
  return (struct range){tensor->start, (axis.count - 1) * axis.stride + tensor->piece, tensor->piece, axis.stride};
}

// Returns how many elements of a run, from its first on, are sure to be in `tensor`.
// That is 0 only if the first is not. A load may cross gaps.
static u64 elements_in(const struct tensor *tensor, const struct access *access, u64 address, i64 step) {
  u64 offset = address - tensor->start, stride = step < 0 ? -(u64)step : (u64)step, along_axis = 0;
  if (offset >= tensor->span) return 0;
  u64 piece = access->kind == LOAD ? tensor->span : tensor->piece;
  for (i32 i = access->kind == LOAD ? 0 : tensor->rank; i--;) {
    struct axis axis = tensor->axes[i];
    u64 index = offset / axis.stride;
    offset %= axis.stride;
    if (index >= axis.count) return 0;
    if (stride == axis.stride) along_axis = step < 0 ? index + 1 : axis.count - index;
  }
  if (offset >= piece || piece - offset < access->size) return 0;
  if (along_axis) return along_axis;
  if (!stride) return UINT64_MAX;
  return (step < 0 ? offset : piece - offset - access->size) / stride + 1;
}

// Returns `elements_in` for the argument that holds the run's first element, or 0 if none does.
static u64 elements_in_any(const struct bounds *bounds, const struct access *access, u64 address, i64 step) {
  u64 count = 0;
  for (const i32 *origin = access->origins; !count && *origin != END_OF_ORIGINS; origin++)
    count = elements_in(&bounds->tensors[*origin], access, address, step);
  for (i64 number = 0; !count && number < bounds->count; number++)
    if (bounds->tensors[number].state == MEASURED) count = elements_in(&bounds->tensors[number], access, address, step);
  return count;
}

// Returns whether each element of a run lies in some argument, and else sets the program's failure.
static int allows(struct program *program, const struct access *access, u64 address, i64 step, i64 length) {
  for (u64 left = length;;) {
    u64 count = elements_in_any(program->bounds, access, address, step);
    if (count >= left) return 1;
    if (!count) {
      program->failure = (struct failure){OUT_OF_BOUNDS, "", access, address};
      return 0;
    }
    left -= count, address += count * step;
  }
}

// Returns whether the pointer of `access` may be derived from this argument.
static int may_come_from(const struct access *access, i64 number) {
  for (const i32 *origin = access->origins; *origin != END_OF_ORIGINS; origin++)
    if (*origin == number) return 1;
  return access->origins[0] == END_OF_ORIGINS;
}

// Returns the argument that a refused access was most likely meant for, or NULL if the kernel has no tensors.
static const struct tensor *meant_tensor(const struct bounds *bounds, const struct access *access, u64 address) {
  const struct tensor *nearest = NULL;
  u64 least = UINT64_MAX;
  for (i64 number = 0; number < bounds->count; number++) {
    const struct tensor *tensor = &bounds->tensors[number];
    if (tensor->state != MEASURED || !may_come_from(access, number)) continue;
    u64 end = tensor->start + tensor->span;
    u64 distance = address < tensor->start ? tensor->start - address : address < end ? 0 : address - end;
    if (!nearest || distance < least) nearest = tensor, least = distance;
  }
  return nearest;
}
