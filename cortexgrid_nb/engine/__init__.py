"""`cg.ChatEngine`: text generation on the continuous batching of transformers."""
