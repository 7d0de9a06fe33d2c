"""What runs behind the training thread: records are resolved, gathered by trace, thinned and handed on."""
