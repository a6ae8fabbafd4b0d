"""What users call, wiring lift/, planner/, emit/ and compilers/ together."""
