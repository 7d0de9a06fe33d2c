"""Writes a command's result, whatever the terminal's encoding and however little of it is read."""

import os
import sys


def show(text: str) -> None:
    try:
        encoding = sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except OSError as error:
        # Python would try the write again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        # A broken pipe only means that the reader, such as `head`, has had enough.
        if not isinstance(error, BrokenPipeError):
            sys.exit(f"otel-torch: cannot write the output: {error.strerror}; send it to another place")
