"""Lifetime risk and event-free years gained under intervention, with death as a competing event."""
