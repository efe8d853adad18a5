"""What prefill and decode workers share: registration, heartbeats, drain, the engine thread."""
