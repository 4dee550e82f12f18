"""The work behind the commands `check`, `audit`, `compare` and `report`."""
