"""The safetensors format, and the folders in which the Hugging Face hub keeps models."""
