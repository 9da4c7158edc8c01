"""The only importer of Ray: connect, reserve, schedule, watch."""
