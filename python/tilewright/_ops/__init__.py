"""A module for each folder of src/ops. docs/api.md states the rules that the calls share."""
