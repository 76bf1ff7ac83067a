"""What changed: which tokens, when, and along which directions. Each description is tested by intervening."""
