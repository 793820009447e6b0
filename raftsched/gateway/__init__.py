"""The public API. A gateway keeps nothing that matters: it validates, routes and relays."""
