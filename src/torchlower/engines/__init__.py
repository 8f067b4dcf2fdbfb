"""From text or IR to something that runs. Each folder here is one engine, and defines an `Engine`."""
