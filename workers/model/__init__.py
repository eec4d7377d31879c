"""Everything that touches a tensor: placement, loading, runners, attention and sampling."""
