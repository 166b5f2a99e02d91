"""A token count for when there is no tokenizer."""


def estimate_tokens(text: str) -> int:
    """Three bytes a token: English prose averages over four, and a Chinese character is three."""
    return -(-(len(text) if text.isascii() else len(text.encode())) // 3)
