"""A module for each folder of `templates/`, whose `KINDS` are the calls that its list may make."""
