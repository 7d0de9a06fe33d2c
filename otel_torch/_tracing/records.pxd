cimport cython

from otel_torch._clocks.device cimport Timed

cdef class Trace


@cython.final
cdef class Record(Timed):
    cdef public object parent, replaced_by
    cdef public Trace trace
    cdef public bint finished, exposed, discarded


@cython.final
cdef class Trace:
    cdef public object kind, key, number, batch_shape, above, linked, attributes, late_attributes
    cdef public object trace_id, sampled, kept, assembly
    cdef public Record top
    cdef public bint numbered_by_hand, current, ends_with_children
    cdef object __weakref__


cpdef above(parent)
cpdef Record nearest_record(parent)
