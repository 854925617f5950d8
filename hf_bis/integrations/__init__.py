"""A reward model in other libraries' training loops."""
