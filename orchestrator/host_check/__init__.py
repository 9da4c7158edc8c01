"""The `check` command: examines this host with no Ray and no pandas. The way in is `command.check_host`."""
