# The agent's last turn, against the row's accepted answers. What the search tool returned earns nothing.
type: short_answer
partial: true  # token F1, so that "Varn exports salt" earns part of what "salt" does
