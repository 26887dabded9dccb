"""The format of size files and tuning files. The library reads them, and `tune` writes them."""
