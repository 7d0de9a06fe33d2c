cimport cython

from otel_torch._clocks.marks cimport Lane, Mark
from otel_torch._clocks.timeline cimport Ruler, Timeline
from otel_torch._pacing cimport Pacer

cdef object get_ident


@cython.final
cdef class Gpu:
    cdef readonly object index, collected_at
    cdef readonly dict lanes
    cdef readonly bint failed
    cdef list _events
    cdef object _free, _recorded, _collecting, _waiting, _anchor_lane, _anchored_at
    cdef Ruler _ruler
    cdef Timeline _timeline
    cdef Pacer _pacer

    cpdef Mark record(self, Lane lane)
    @cython.locals(mark=Mark)
    cdef _collect(self)
    @cython.locals(mark=Mark)
    cdef _take_passed(self, Lane lane, waiting, list passed)
