"""What all parts share: attribute names, the finished span, and the guard for our own faults."""
