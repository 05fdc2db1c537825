"""Render a ``Record`` as text, figures, dashboards and files."""
