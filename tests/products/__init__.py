"""Generated matrix products, and the rewrites around them."""
