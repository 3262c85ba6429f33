"""Results as JSON, HTML, Markdown, JUnit and terminal text."""
