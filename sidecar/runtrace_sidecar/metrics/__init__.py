"""The totals of what runs did, and the collector that shows them and the ledger to Prometheus."""
