"""The dashboard: HTML pages that the node renders from calls of its public API.

Those calls carry the browser's token, so the dashboard can do only what that token allows. Start at
`site.py`, which has the routes. `pages.py` and `overview.py` fetch the data for `templates/`, and
`actions.py` handles the forms.
"""

from raftsched.web.site import mount

__all__ = ["mount"]
