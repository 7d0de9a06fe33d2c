"""One sampling decision for each trace."""


class TraceSampler:
    pass
