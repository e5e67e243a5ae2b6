"""Each API is a translation: from its request to prompts and `Options`, and from pieces of reply to its events."""
