"""What every other package needs: errors, logging, seeding, settings, users' code, stopping."""
