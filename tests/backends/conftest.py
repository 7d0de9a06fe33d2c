from tests.support.collector import collectors

__all__ = ["collectors"]
