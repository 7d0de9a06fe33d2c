cimport cython

from otel_torch._finished cimport Batch


@cython.final
cdef class Backlog:
    cdef readonly Py_ssize_t capacity, spans
    cdef object _ordinary, _precious, _shed

    cpdef add(self, Batch batch)
    @cython.locals(batch=Batch)
    cpdef list take(self, spans)
