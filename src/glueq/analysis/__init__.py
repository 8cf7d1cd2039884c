"""Plots, videos and reports, from what storage reads and arrays that it is handed."""
