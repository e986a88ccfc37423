"""What each mesh axis is for, and how each leaf is split along them."""
