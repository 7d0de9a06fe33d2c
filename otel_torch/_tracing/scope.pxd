from otel_torch._clocks.marks cimport Mark
from otel_torch._tracing.context cimport make_current
from otel_torch._tracing.records cimport Record
from otel_torch._tracing.tracer cimport Tracer, _Process

cdef _Process process
cdef object detach


cdef class Scope:
    cdef public Tracer tracer
    cdef public Record record
    cdef readonly object _token
    cdef object _in_profiler, _listener

    cdef hold(self, Tracer tracer, Record record)
    cpdef begin(self, context, parent, long long start, Mark mark)
    cpdef enter(self, context)
    cpdef leave(self)
