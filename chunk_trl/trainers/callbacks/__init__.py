"""Trainer callbacks: guards that stop a dead run, and schedules."""
