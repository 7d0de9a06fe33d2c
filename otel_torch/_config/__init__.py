"""Settings from arguments, flags and the environment."""
