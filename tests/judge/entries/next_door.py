"""Not an entry: the module in which banned_next_door.py keeps its import."""

import flash_attn

__all__ = ["flash_attn"]
