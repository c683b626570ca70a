"""Recipe in, `Trainer` run, run folder out."""
