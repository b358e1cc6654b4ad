"""Text: readers of texts, tokens, tags and chats, with their tasks and evaluators."""
