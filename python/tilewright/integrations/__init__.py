"""Other libraries' attention functions, on our kernels. docs/integrations.md is the guide.

Import the module that you need: none is loaded here, so none of those libraries is required.
"""
