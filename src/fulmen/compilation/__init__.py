"""Executing updates and acting as compiled graphs, with the same maths as in eager mode."""
