cimport cython

from otel_torch._tracing.loop cimport Loop
from otel_torch._tracing.phases cimport loop_in
from otel_torch._tracing.scope cimport Scope
from otel_torch._tracing.tracer cimport active

cdef object get_context, this_thread


cdef class OpenStep(Scope):
    cdef Loop loop


@cython.locals(span=OpenStep)
cpdef OpenStep begin_step(number)
