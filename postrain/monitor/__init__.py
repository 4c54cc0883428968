"""Shows a run while it trains, on the console and in Weights & Biases."""
