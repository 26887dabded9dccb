"""`tilewright bench step`: a whole forward pass of an accelerated model, launch by launch."""
