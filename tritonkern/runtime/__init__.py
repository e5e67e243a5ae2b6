"""What every op stands on: the card record, registration, launching, argument checks and errors."""
