"""An executor in a process of its own, so that its crash costs a restart and not the job."""
