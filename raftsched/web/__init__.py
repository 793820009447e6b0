"""The dashboard: HTML pages that the node renders from calls of its public API.

Those calls carry the browser's token, so the dashboard can do only what that token allows. Start at
`site.py`, which has the routes. The modules in `pages/` fetch the data for `templates/`, and
`actions.py`, `bulk.py` and `signing_in.py` handle the forms.
"""

from raftsched.web.site import mount

__all__ = ["mount"]
