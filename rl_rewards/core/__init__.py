"""The interface that every reward, trainer and command stands on."""
