"""Chats with tools and thoughts: from messages to a prompt and a grammar, and from a reply back to its parts."""
