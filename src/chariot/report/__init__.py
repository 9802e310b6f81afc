"""Writing a release: its disclosure-controlled tables, figures, HTML report and manifest."""
