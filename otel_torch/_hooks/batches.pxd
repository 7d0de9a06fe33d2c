from otel_torch._tracing.loop cimport Loop
from otel_torch._tracing.phases cimport begin_fetch, current_loop

cdef object Tensor

cpdef note_batch(Loop loop, batch)
cdef _first_shape(batch, depth)
