"""What depends on the runtime, its release and the device."""
