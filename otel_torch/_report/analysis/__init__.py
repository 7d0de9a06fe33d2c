"""Takes the table of spans and returns data: no English, and no input or output."""
