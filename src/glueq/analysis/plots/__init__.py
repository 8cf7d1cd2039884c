"""Figures, drawn with matplotlib in one shared style."""
