"""Episodes that the user's own agent plays, through an endpoint with OpenAI's chat completions."""
