"""`describe()`: how a model is built, wrapped and sharded."""
