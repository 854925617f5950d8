"""The rollout row, readers and writers, validation and images."""
