"""Fetches the data for the pages. Each page's function returns the variables for its template."""
