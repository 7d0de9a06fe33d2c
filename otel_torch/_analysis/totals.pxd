cimport cython

from otel_torch._finished cimport Batch, SpanData


cdef double _BINS_PER_E


cdef extern from "math.h":
    cpdef double log(double number)


@cython.final
cdef class _Tally:
    cdef public long long calls
    # Spans given a far-off `end_time` would overflow an integer.
    cdef public double total_ns, children_ns, host_less_device_ns
    cdef public dict bins
    cdef public bint on_device, is_rank

    @cython.locals(duration=cython.longlong, index=cython.long)
    cdef add(self, SpanData span)


@cython.final
cdef class Totals:
    cdef object _lock, _rank
    cdef dict _by_name, _by_site
    cdef long long _first, _last

    @cython.locals(span=SpanData, tally=_Tally)
    cpdef add(self, Batch batch)
