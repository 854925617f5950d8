"""A reward model behind HTTP. The client needs neither torch nor the extra `serve`."""
