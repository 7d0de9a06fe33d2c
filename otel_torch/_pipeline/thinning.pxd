cimport cython

from otel_torch._pacing cimport Pacer
from otel_torch._pipeline.assembly cimport Assembly
from otel_torch._tracing.records cimport Record, Trace, nearest_record


@cython.final
cdef class Thinner:
    cdef object _tracer, _left_out
    cdef Pacer _pacer

    @cython.locals(record=Record)
    cpdef list thin(self, Trace trace, Assembly assembly, list records, long long room, bint last)


cdef bint _is_needed(Record record)
cdef _replacement(Record record)
cdef double _weight(Record record, Trace trace)
@cython.locals(size=Py_ssize_t)
cdef Py_ssize_t _size(attributes)
