"""The name that `check` shares with a plan. It has no time to import the rest, which needs pydantic."""

HEALTH = "health"  # a family with no cases: it looks at each host before and after those of the others
