"""Gives a segment its loop domains. All rules of thumb live here."""
