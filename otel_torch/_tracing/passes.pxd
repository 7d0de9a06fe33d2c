from otel_torch._clocks.marks cimport Mark
from otel_torch._tracing.pending cimport Pending
from otel_torch._tracing.records cimport Trace
from otel_torch._tracing.tracer cimport Tracer

cdef object _RANK, _STEP
cdef long long _STEPS_BETWEEN_LOOKS


cdef class Passes:
    cdef public Trace step, evaluation, upcoming
    cdef public long long last_end
    cdef public Mark last_end_mark
    cdef Tracer _tracer
    cdef object _resume_at
    cdef long long _opened

    cpdef Trace open_step(self, Pending pending, number)
    cpdef close(self, at)
    cpdef forget_time(self)
    cpdef Trace _new(self, kind, at)
    cdef _finish(self, Trace trace, at)
