"""Every file format (docs/formats.md)."""
