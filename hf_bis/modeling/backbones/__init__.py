"""Stock backbones: loading them, and what differs between their families."""
