"""Reads the event log behind the training thread: finds the steps, and gives each span its trace and ids."""
