"""Native tool calls: the functions of `env.tools`, and the episodes in which the model calls them."""
