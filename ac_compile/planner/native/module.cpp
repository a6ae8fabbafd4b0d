// The two entry points. Both take and return arrays of 64-bit integers, as bytes.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "anneal.h"

namespace {

const i64* integers(const char* bytes) { return reinterpret_cast<const i64*>(bytes); }

Ids ids(const char* bytes, Py_ssize_t length) { return Ids(integers(bytes), integers(bytes + length)); }

PyObject* to_bytes(const std::vector<i64>& values) {
  return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(i64));
}

// Returns the time, the bytes held at each run, then buffer, birth and death for each life.
PyObject* simulate(PyObject*, PyObject* args) {
  const char *packed, *order;
  Py_ssize_t packed_length, length;
  if (!PyArg_ParseTuple(args, "y#y#", &packed, &packed_length, &order, &length)) return nullptr;
  Problem problem(integers(packed));
  State state(problem, ids(order, length));
  if (!state.legal) return PyErr_Format(PyExc_ValueError, "the schedule reads a result that it does not have");
  std::vector<i64> out{state.time};
  i64 held = 0;
  for (const Run& run : state.runs.pool) {
    out.push_back(held + state.memory.rise(run));
    held += run.born - run.freed;
  }
  for (size_t buffer = 0; buffer < state.usage.size(); buffer++)
    for (Life life : state.usage[buffer].lives) out.insert(out.end(), {i64(buffer), life.birth, life.death});
  return to_bytes(out);
}

PyObject* anneal(PyObject*, PyObject* args) {
  const char *packed, *order, *goal;
  Py_ssize_t packed_length, length, goal_length;
  if (!PyArg_ParseTuple(args, "y#y#y#", &packed, &packed_length, &order, &length, &goal, &goal_length)) return nullptr;
  Ids best;
  Py_BEGIN_ALLOW_THREADS
  Problem problem(integers(packed));
  const i64* wish = integers(goal);
  best = Annealer(problem, ids(order, length), Goal{wish[0], wish[1], wish[2], wish[3], wish[4]}).run();
  Py_END_ALLOW_THREADS
  return to_bytes(std::vector<i64>(best.begin(), best.end()));
}

PyMethodDef methods[] = {
    {"simulate", simulate, METH_VARARGS, nullptr},
    {"anneal", anneal, METH_VARARGS, nullptr},
    {nullptr, nullptr, 0, nullptr},
};
PyModuleDef module = {PyModuleDef_HEAD_INIT, "_native", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace

PyMODINIT_FUNC PyInit__native() { return PyModule_Create(&module); }
