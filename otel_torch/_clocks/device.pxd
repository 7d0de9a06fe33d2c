cimport cython

from otel_torch._clocks.marks cimport Lane, Mark
from otel_torch._finished cimport SpanData

cdef object get_ident


cdef class Timed(SpanData):
    cdef public Mark start_mark, end_mark


@cython.final
cdef class DeviceClock:
    cdef readonly object accelerator
    cdef object _current_device, _current_handle, _cuda
    cdef dict _gpus
    cdef Mark _without_cuda
    cdef long long _polled_at

    cpdef Mark mark(self, device=*)
    cpdef Mark mark_end(self, Mark start)
    cpdef bint resolve(self, Timed span)
    cpdef give_up(self, Timed span, reason)


cdef _why_untimed(Mark start, Mark end)
cdef _duration(Mark start, Mark end)
