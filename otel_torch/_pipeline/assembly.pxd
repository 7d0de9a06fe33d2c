cimport cython


@cython.final
cdef class Assembly:
    cdef public list ready, unresolved
    cdef public object wall_offset, held, calls, folds
    cdef public long long since, last_end, left_out_spans, left_out_ns
    cdef public double weight
    cdef public bint closed, top_released, shed
