"""When things happened: on the host, on a device, and on the wall clock. docs/device-time.md explains how."""
