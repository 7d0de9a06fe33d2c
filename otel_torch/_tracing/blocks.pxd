from otel_torch._clocks.marks cimport Mark
from otel_torch._tracing.context cimport span_in
from otel_torch._tracing.records cimport Record
from otel_torch._tracing.scope cimport Scope
from otel_torch._tracing.stretch cimport parent_from
from otel_torch._tracing.tracer cimport Tracer, _Process

cdef _Process process
cdef object _get_running_loop, get_context, this_thread


cdef class OpenBlock(Scope):
    cdef public object device
    cdef public bint memory
    cdef object _peak


cpdef find_parent(Tracer tracer, current)
cpdef Mark mark_for(Tracer tracer, device)
cdef Mark _mark(Tracer tracer, device)
