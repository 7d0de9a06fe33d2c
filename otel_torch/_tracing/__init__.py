"""What the training thread runs. It only takes notes; `_pipeline` turns them into batches."""
