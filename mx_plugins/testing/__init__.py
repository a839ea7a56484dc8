"""CPU stand-ins for the engines, tiny recipes and rank launchers: for the demo, our tests and your CI."""
