"""Running collectors and replay buffers in Ray actors."""
