from otel_torch._clocks.marks cimport Mark
from otel_torch._tracing.stretch cimport parent_from
from otel_torch._tracing.tracer cimport Tracer, _Process

cdef _Process process
cdef object _get_running_loop, this_thread


cpdef find_parent(Tracer tracer, current)
cpdef Mark mark_for(Tracer tracer, device)
cdef Mark _mark(Tracer tracer, device)
