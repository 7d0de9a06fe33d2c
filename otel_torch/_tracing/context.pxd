cdef object Context, _get

cpdef span_in(context)
cpdef make_current(span, context)
