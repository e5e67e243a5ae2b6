"""The structure of a reply: reading its thought and its tool calls, and holding it to a grammar."""
