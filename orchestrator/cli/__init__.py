"""The commands: arguments in, one library call, output out. Each imports what it needs when it runs, so that
`--help` and a refusal are instant."""
