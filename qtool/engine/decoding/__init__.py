"""Running a decoder token by token, from plans that serve a text of any length."""
