"""Plain tallies, and the collector that shows them and the ledger to Prometheus."""
