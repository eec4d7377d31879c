"""Sequences, pages, the scheduler and the step loop. No torch, so its tests are instant."""
