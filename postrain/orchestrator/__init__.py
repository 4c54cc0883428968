"""The driver process: it checks a job, starts the engines, and runs the training loop under a supervisor."""
