"""`tritonkern serve`: OpenAI's, Anthropic's and llama-server's HTTP APIs over one engine."""
