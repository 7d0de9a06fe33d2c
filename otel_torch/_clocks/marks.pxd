cdef class Lane:
    cdef public object gpu, stream, handle, label, is_capturing, queue
    cdef public long long progressed_at
    cdef public bint stalled


cdef class Mark:
    cdef public Lane lane
    cdef public Mark twin
    cdef public object event, thread, fallback, time
    cdef public long long recorded_at, device_ns

    cpdef catch_up(self)
    cpdef why_untimed(self)
