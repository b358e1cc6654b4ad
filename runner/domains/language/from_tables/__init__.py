"""Texts, prompts and chats in the columns of `data=table`."""
