"""From step scores to a choice among candidates. Needs no torch."""
