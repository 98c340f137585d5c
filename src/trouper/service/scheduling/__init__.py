"""Deciding which jobs run, and with how many CPUs. Nothing here reads the store or starts a process."""
