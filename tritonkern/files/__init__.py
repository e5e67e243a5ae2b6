"""GGUF files: headers, shards, ollama's variants, downloads, and the upload to a device."""
