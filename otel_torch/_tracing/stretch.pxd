from otel_torch._tracing.records cimport Record, Trace


cdef class Stretch:
    cdef public object loop, displaced, at, parent, pending
    cdef public Trace trace
    cdef public bint settled, only_evaluated

    cpdef settle(self, Trace trace)


cpdef beneath(span)
cpdef parent_from(span)
cdef Record _record_of(span)
cpdef bint lies_in(parent, Trace trace)
cpdef Stretch stretch_above(parent)
