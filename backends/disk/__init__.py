"""What every stored thing needs: atomic files, locks, append-only logs, deadlines and format versions."""
