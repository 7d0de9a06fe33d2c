"""Reads the dumps of torch's Flight Recorder as spans, one for each rank."""
