"""All that the training thread runs. It appends spans and events to a log, and `_steps` reads that later."""
