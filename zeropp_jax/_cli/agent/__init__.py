"""A host's side of a job: starts the user's script, and stops it when the launcher is gone."""
