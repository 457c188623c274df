"""Gives a segment its loop domains. All tuning lives here."""
