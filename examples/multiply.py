"""One tool, for the experiment `tools`. Its type hints and docstring are what the model is told about it."""


def multiply(a: int, b: int) -> int:
    """Multiplies two numbers.

    Args:
        a: A factor.
        b: A factor.
    """
    return a * b
