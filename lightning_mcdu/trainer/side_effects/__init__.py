"""Undoing or discarding the effects of the user's steps and hooks, in the calls that are not the Trainer's."""
