from otel_torch._hooks.eager cimport is_plain_call
from otel_torch._tracing.phases cimport begin_backward, begin_update, current_loop

cdef _begin(optimizer, bint has_closure)
