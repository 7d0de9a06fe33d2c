cimport cython

from otel_torch._clocks.marks cimport Mark
from otel_torch._tracing.records cimport Trace
from otel_torch._tracing.scope cimport new_record
from otel_torch._tracing.tracer cimport Tracer

cdef object _RANK, _STEP
cdef long long _STEPS_BETWEEN_LOOKS
cdef list _spare_traces


cdef class Passes:
    cdef public Trace step, evaluation, upcoming
    cdef public long long last_end
    cdef public Mark last_end_mark
    cdef Tracer _tracer
    cdef object _resume_at
    cdef long long _opened

    cpdef Trace open_step(self, tuple at, number, caller)
    cpdef close(self, at)
    cpdef forget_time(self)
    cpdef Trace _new(self, kind, at)
    @cython.final
    cdef inline _finish(self, Trace trace, at)


cdef Trace _new_trace()
