"""Texts, pairs, ranked documents and questions, as token ids."""
