"""Showing results on a terminal and on HTML pages. Only `render` needs the `report` extra."""
