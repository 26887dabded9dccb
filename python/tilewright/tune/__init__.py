"""`tilewright tune`, and the loading of its results. docs/tune.md is the manual."""
