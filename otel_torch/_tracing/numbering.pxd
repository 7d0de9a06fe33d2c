cimport cython

from otel_torch._tracing.records cimport Trace


@cython.final
cdef class StepNumbers:
    cdef public bint detecting, by_hand
    cdef public object last_key
    cdef object _next, _count, _last_pass, _last_given, _repeats
    cdef bint _next_by_hand

    cpdef assign_next(self, Trace step)
    cpdef assign(self, Trace step, number)
