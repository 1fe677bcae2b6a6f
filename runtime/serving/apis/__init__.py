"""The requests and responses of OpenAI's and Anthropic's APIs. These files know nothing of HTTP."""
