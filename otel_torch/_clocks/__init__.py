"""When things happened: on the host, on a device, and on the wall clock. docs/internals.md explains how."""
