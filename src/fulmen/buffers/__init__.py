"""Storage for experience: rollouts and replay buffers, which are independent of any algorithm."""
