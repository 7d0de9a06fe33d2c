cimport cython

from otel_torch._tracing.placing cimport find_parent
from otel_torch._tracing.loop cimport Loop
from otel_torch._tracing.records cimport Record
from otel_torch._tracing.scope cimport Scope, new_record
from otel_torch._tracing.tracer cimport Tracer, _Process

cdef _Process process
cdef object SPAN_KEY, get_context, value_in, this_thread


cdef class OpenPhase(Scope):
    cdef public Loop loop
    cdef public object on_exit
    cdef long depth
    cdef bint was_nested

    @cython.locals(end=cython.longlong)
    cpdef close(self, error)


@cython.locals(loop=Loop)
cpdef Loop current_loop()
@cython.locals(loop=Loop)
cpdef Loop loop_in(Tracer tracer)
cpdef OpenPhase begin_fetch(Loop loop, iterator)
cpdef OpenPhase begin_call(Loop loop, site, bint trains, bint evaluates)
cpdef OpenPhase begin_backward(Loop loop)
cpdef OpenPhase begin_update(Loop loop, site, optimizer, bint has_closure=*)
cdef Record _start(Loop loop, site)
cdef tuple _at(Record record)
cdef bint _loop_decides(Loop loop)
@cython.locals(span=OpenPhase)
cdef OpenPhase _enter(Loop loop, Record record, parent, context, bint nests)
