"""What a model keeps of its sequences: the KV cache and the recurrent states."""
