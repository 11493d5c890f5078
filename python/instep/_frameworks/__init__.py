"""Saves and resumes for scripts that train with Hugging Face Trainer or Lightning."""
