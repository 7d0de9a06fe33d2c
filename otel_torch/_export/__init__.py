"""Takes finished spans to their destinations. docs/reference/delivery.md describes what users see of it.

`ExportFanout` gives each batch to one `ExportWorker` for each destination. The worker queues it, and its
thread writes it to a `Sink`: files, OTLP, an exporter or the application's provider.
"""
