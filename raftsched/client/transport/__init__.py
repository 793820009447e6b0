"""How a client's calls reach a node, and are repeated at another when that fails."""
