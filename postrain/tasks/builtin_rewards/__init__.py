"""The rewards that `reward.fn` can name without a file."""
