"""Pictures, the references that rows hold in their place, and the roots that those point into."""
