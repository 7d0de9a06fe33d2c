"""The background thread: it gathers finished spans by trace, adds them up, samples them and hands them on."""
