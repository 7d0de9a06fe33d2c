cimport cython

from otel_torch._tracing.records cimport Trace
from otel_torch._tracing.stretch cimport Stretch, beneath, parent_from

cdef object SPAN_KEY, get_context, value_in


@cython.final
cdef class Pending:
    cdef public object at, displaced, batch_shape
    cdef public list stretches
    cdef public long long fetches, backwards
    cdef public bint evaluated, called, trains, failed, fetched_ahead, rolled_out

    cpdef caller(self)
    @cython.locals(settled=Py_ssize_t)
    cpdef add(self, Stretch stretch)
    @cython.locals(stretch=Stretch)
    cpdef settle(self, Trace trace)
