cimport cython

from otel_torch._tracing.loop cimport Loop
from otel_torch._tracing.phases cimport loop_in
from otel_torch._tracing.records cimport Trace
from otel_torch._tracing.scope cimport Scope
from otel_torch._tracing.tracer cimport _Process, active

cdef _Process process
cdef object LiveSpan, SPAN_KEY, get_context, this_thread, value_in


cdef class MarkedStep:
    cdef object _number
    cdef Loop _loop
    cdef Scope _span

    @cython.locals(loop=Loop)
    cpdef open(self)


cdef Trace _open_step(Loop loop, number, context)
