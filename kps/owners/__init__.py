"""An optimizer's state in parts, each of which only one or two workers hold. No framework."""
