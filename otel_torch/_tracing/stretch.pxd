from otel_torch._tracing.records cimport Record, Trace
from otel_torch._tracing.scope cimport Scope


cdef class Stretch:
    cdef public object loop, displaced, at, parent, pending
    cdef public Trace trace
    cdef public bint settled, only_evaluated

    cpdef settle(self, Trace trace)


cpdef beneath(span)
cpdef parent_from(span)
cdef bint _has_begun(Scope span)
cpdef bint lies_in(parent, Trace trace)
cpdef Stretch stretch_above(parent)
