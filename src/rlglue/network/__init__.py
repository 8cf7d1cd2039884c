"""The codec's own socket class and constants."""
