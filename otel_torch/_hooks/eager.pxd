cdef dict _compiler
cdef object _is_jit_tracing, _dispatch_modes, _graph_task

cpdef bint is_plain_call()
