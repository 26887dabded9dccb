"""`tilewright tune`. docs/tune.md is the manual.

Only a worker process touches a device, and only `measure`, `workloads` and `ranks` import torch. So
the command checks its input at once, and outlives a kernel that crashes.
"""
