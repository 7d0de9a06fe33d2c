from otel_torch._tracing.loop cimport Loop
from otel_torch._tracing.phases cimport loop_in
from otel_torch._tracing.scope cimport Scope
from otel_torch._tracing.tracer cimport active

cdef object LiveSpan, get_context, this_thread


cdef class MarkedStep:
    cdef object _number
    cdef Loop _loop
    cdef Scope _span
