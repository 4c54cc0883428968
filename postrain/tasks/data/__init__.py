"""Reads rows from the user's files, and draws tokenized prompts from them in a repeatable order."""
