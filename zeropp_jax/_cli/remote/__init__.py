"""The launcher's side of a job: hosts, SSH, and the processes that it starts there."""
