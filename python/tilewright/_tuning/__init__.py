"""The format of size files and tuning files. The library reads them, and `tune` writes them."""

VARIABLE = "TILEWRIGHT_TUNING"  # It names a file to load along with the library.
