"""Load for a running fleet: what to send, sending it, and what came of it."""
