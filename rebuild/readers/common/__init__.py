"""What readers share: weights, observations, action heads and notes."""
