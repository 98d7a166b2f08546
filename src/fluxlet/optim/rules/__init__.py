"""The update rules, and their base class."""
