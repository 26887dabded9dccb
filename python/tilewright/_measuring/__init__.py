"""What `bench`, `tune` and `stress` share: the device under test, timers, and uneven groups."""
