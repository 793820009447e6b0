"""Running handlers on threads, on an event loop or in processes of their own."""
