"""The worker: loads one model on its devices, takes token ids and streams token ids."""
