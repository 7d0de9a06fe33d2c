from otel_torch._hooks.batches cimport note_batch
from otel_torch._hooks.eager cimport is_plain_call
from otel_torch._tracing.phases cimport begin_call, current_loop

cdef object _LOSS, is_grad_enabled
