"""Carrying a move out and undoing it, in floating point and in fixed point."""
